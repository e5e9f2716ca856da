"""Administration over MQTT: a JSON request under $CONTROL/, and a JSON response to the client that sent it."""

from .clients import ClientOperations
from .desk import Desk, NoArguments, Operation
from .letters import LetterOperations
from .queues import QueueOperations
from .retained import RetainedOperations

__all__ = [
    "ClientOperations",
    "Desk",
    "LetterOperations",
    "NoArguments",
    "Operation",
    "QueueOperations",
    "RetainedOperations",
]
