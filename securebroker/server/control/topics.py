"""Requests about topics. Any client may make them, and is shown only what its grants cover."""

from typing import Any

from msgspec import Struct

from ...core.hub import Hub
from ...core.session import Session
from ...errors import ConfigError
from ...logs import quoted
from ...security.access import VERBS
from ...topics import topic_problem
from .desk import Operation


class Named(Struct, forbid_unknown_fields=True):
    topic: str


class Page(Struct, forbid_unknown_fields=True):
    filter: str = "#"
    after: str = ""


class TopicOperations:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._catalogue = hub.catalogue
        self.table = {
            "topics/create": Operation(Named, self._create, is_public=True),
            "topics/delete": Operation(Named, self._delete, is_public=True),
            "topics/list": Operation(Page, self._list, is_public=True),
            "topics/describe": Operation(Named, self._describe, is_public=True),
        }

    async def _create(self, named: Named, asker: Session) -> dict[str, Any]:
        return {"created": self._catalogue.create(asker, named.topic)}

    async def _delete(self, named: Named, asker: Session) -> dict[str, Any]:
        return {"deleted": self._catalogue.delete(asker, named.topic)}

    async def _list(self, page: Page, asker: Session) -> dict[str, Any]:
        topics, reached = self._catalogue.page(asker, page.filter, page.after)
        declared, retained = self._catalogue.declared, self._hub.retained
        rows = [{"topic": each, "declared": each in declared, "retained": bool(retained.get(each))} for each in topics]
        return {"topics": rows, "reached": reached}

    async def _describe(self, named: Named, asker: Session) -> dict[str, Any]:
        topic, constraints = named.topic, self._hub.dispatcher.constraints
        if problem := topic_problem(topic):
            raise ConfigError(f"{quoted(topic)} is not a topic: {problem}")
        may = {verb: self._catalogue.may(asker, verb, topic) for verb in VERBS}
        if not any(may.values()):
            return {"declared": False, "retained": False, "may": may, "rules": [], "policies": []}
        rules = sorted(constraints.rules_for(topic), key=lambda rule: rule.line)
        policies = sorted(constraints.policy_lines_for(topic).values(), key=lambda policy: policy.line)
        return {
            "declared": topic in self._catalogue.declared,
            "retained": self._hub.retained.get(topic) is not None,
            "may": may,
            "rules": [{"filter": r.filter, "line": r.line, "text": r.text, "warns": r.only_warns} for r in rules],
            "policies": [{"filter": p.filter, "line": p.line, "text": p.text} for p in policies],
        }
