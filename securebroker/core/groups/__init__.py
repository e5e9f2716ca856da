"""Consumer groups: `$share/GROUP/FILTER`. The queue belongs to the group, and each message goes to one member."""

from .group import Group
from .groups import Groups
from .member import Member
from .task import Task

__all__ = ["Group", "Groups", "Member", "Task"]
