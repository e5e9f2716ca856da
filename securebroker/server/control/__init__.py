"""Administration over MQTT: a JSON request under $CONTROL/, and a JSON response to the client that sent it."""

from .desk import Desk, Operation
from .letters import LetterOperations
from .retained import RetainedOperations

__all__ = ["Desk", "LetterOperations", "Operation", "RetainedOperations"]
