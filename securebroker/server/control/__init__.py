"""Administration over MQTT: a JSON request under $CONTROL/, and a JSON response to the client that sent it."""

from .backup import BackupOperations
from .clients import ClientOperations
from .desk import Desk, NoArguments, Operation
from .letters import LetterOperations
from .queues import QueueOperations
from .retained import RetainedOperations
from .sessions import SessionOperations
from .topics import TopicOperations

__all__ = [
    "BackupOperations",
    "ClientOperations",
    "Desk",
    "LetterOperations",
    "NoArguments",
    "Operation",
    "QueueOperations",
    "RetainedOperations",
    "SessionOperations",
    "TopicOperations",
]
