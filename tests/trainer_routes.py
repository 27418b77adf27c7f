"""Middleware for real vLLM. It stands in for transfers between GPUs, and for the routes that AReaL adds.

A transfer names a folder, from which the server loads the weights.
"""

from starlette.requests import Request
from starlette.responses import JSONResponse

_WITHOUT_EFFECT = (
    *("/init_weight_transfer_engine", "/start_weight_update", "/finish_weight_update"),
    "/areal_init_weights_update_group",
)


class StandIns:
    def __init__(self, app):
        self._app, self._announced = app, None

    async def __call__(self, scope, receive, send):
        is_ours = scope["type"] == "http" and await self._has_handled(Request(scope, receive))
        await (JSONResponse({"success": True}) if is_ours else self._app)(scope, receive, send)

    async def _has_handled(self, request):
        engine = request.app.state.engine_client

        async def load(folder):
            await engine.collective_rpc("reload_weights", kwargs={"weights_path": folder})

        match request.url.path:
            case "/update_weights":
                await load((await request.json())["update_info"]["folder"])
            case "/areal_pause_generation":
                await engine.pause_generation(mode="abort")
            case "/areal_continue_generation":
                await engine.resume_generation()
            case "/areal_set_update_weight_meta":
                self._announced = (await request.json())["group_name"]
            case "/areal_update_weights_xccl":
                await load(self._announced)
            case path:
                return path in _WITHOUT_EFFECT
        return True
