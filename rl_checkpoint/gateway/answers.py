"""The gateway's own errors, as replies."""

from rl_checkpoint.wire.client import Answer

ERROR_TYPE = "rl_checkpoint"


class AnswerError(Exception):
    """Ends a request with this answer, which is an upstream's or our own.

    `was_event` says that the upstream gave it inside a stream, after the status 200.
    """

    def __init__(self, answer: Answer, is_ours: bool = False, was_event: bool = False) -> None:
        super().__init__(answer, is_ours, was_event)
        self.answer = answer
        self.is_ours = is_ours
        self.was_event = was_event


def error_answer(status: int, message: str) -> Answer:
    """It has the form that OpenAI's clients show."""
    return Answer.of({"error": {"message": message, "type": ERROR_TYPE, "code": status}}, status)


def refusal(status: int, message: str) -> AnswerError:
    return AnswerError(error_answer(status, message), is_ours=True)
