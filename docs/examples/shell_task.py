"""An episode for grpo.py whose tool is a real shell, from SWE-ReX's local runtime.

The model keeps notes on a thing, in a file that only the shell's working directory and a variable lead to.
The local runtime isolates nothing, so the model's words reach the shell only as quoted text.
"""

import asyncio
import shlex
import shutil
import tempfile
from pathlib import Path

from swerex.runtime.abstract import BashAction, CreateBashSessionRequest
from swerex.runtime.local import LocalRuntime

from rl_checkpoint.rollouts import Chat

ROOT = Path(tempfile.gettempdir())


class Shell:
    """After a kill, its recorded commands are run again on a new one.

    SWE-ReX's local methods block although they are `async`. So ours are not, and get a thread.
    """

    def __init__(self, environment_id):
        self.folder, self.runtime = ROOT / environment_id, LocalRuntime()
        self.folder.mkdir()
        asyncio.run(self.runtime.create_session(CreateBashSessionRequest(startup_timeout=60)))
        self.run(f"cd {shlex.quote(str(self.folder))}")

    def run(self, command):
        # Its check of the exit code gives the shell 0.1 s, which a busy machine exceeds.
        action = BashAction(command=command, timeout=60, check="ignore")
        return asyncio.run(self.runtime.run_in_session(action)).output.strip()

    def files(self):
        paths = sorted(path for path in self.folder.rglob("*") if path.is_file())
        return {str(path.relative_to(self.folder)): path.read_text() for path in paths}

    def close(self):
        asyncio.run(self.runtime.close())
        shutil.rmtree(self.folder)

    @classmethod
    def release_abandoned(cls, is_abandoned):
        """A shell ends with its worker, so only its folder is left."""
        for folder in ROOT.glob("rlc-*"):
            if is_abandoned(folder.name):
                shutil.rmtree(folder, ignore_errors=True)


class ShellWithSnapshots(Shell):
    """After a kill, only the commands since the last turn began are run again."""

    def snapshot(self):
        directory = Path(self.run("pwd")).relative_to(self.folder)
        return {"files": self.files(), "directory": str(directory), "thing": self.run('echo "$THING"')}

    @classmethod
    def restore(cls, snapshot, environment_id):
        shell = cls(environment_id)
        for name, text in snapshot["files"].items():
            (shell.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (shell.folder / name).write_text(text)
        directory, thing = shlex.quote(snapshot["directory"]), shlex.quote(snapshot["thing"])
        shell.run(f"mkdir -p {directory} && cd {directory} && export THING={thing}")
        return shell


KINDS = {"rebuild": Shell, "snapshot": ShellWithSnapshots}


async def play(kind, episode, thing):
    chat = Chat(episode, episode.worker.renderer)
    async with episode.environment(kind) as shell:
        await shell.run(f"mkdir notes && cd notes && export THING={thing}")
        question = f"I need a {thing}. What shall I order?"
        for _ in range(2):
            reply = await chat.send([{"role": "user", "content": question}], max_tokens=6)
            words = "".join(
                letter if letter.isascii() and letter.isalnum() else " " for letter in reply.content
            )
            await shell.run(f'echo {shlex.quote(words)} >> "$THING.txt"')
            count = await shell.run('grep -ci "$THING" "$THING.txt"')
            question = f"{count} of your notes name it. What shall I order?"
        return {"reward": int(count) / 2, "files": await shell.files()}
