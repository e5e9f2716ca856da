import json
import re
import socket
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from securebroker import ConfigError
from securebroker.constraints import first_violation, load_constraints, parse_constraints

DRAFT_7 = "http://json-schema.org/draft-07/schema#"


def load(text):
    return parse_constraints(text, "constraints.ini", Path())


def judge(rules, payload):
    return first_violation(load(f"t\n{{\n{rules}\n}}").rules_for("t"), payload)


def judge_by_schema(schema, payload):
    Path("s.json").write_text(json.dumps(schema))
    return judge("schema=s.json", payload)


def nested(depth):
    return b"[" * depth + b"]" * depth


VERDICTS = {
    "length=2": ([b"ab", "é".encode()], [b"", b"a", b"abc"]),
    "min_length=1": ([b"a"], [b""]),
    "MAX_Length=1KiB": ([b"", bytes(1024)], [bytes(1025)]),
    "type=bytes": ([b"", b"\xff"], []),
    "type=text": ([b"", "é".encode()], [b"\xff", b"\xed\xa0\x80"]),
    "type=int": ([b"0", b"-12", b"+7", b"9" * 30], [b"", b"1.0", b"1e3", b"1_0", b" 1", b"1\n", "١".encode()]),  # noqa: RUF001
    "type=Float": ([b"1", b"-.5", b"5.", b"1e-3"], [b"", b".", b"nan", b"inf", b"1e999", b"0x1", b"1,5", b"9" * 400]),
    "type=bool": ([b"true", b"false"], [b"True", b"1", b""]),
    "type=json": ([b"1", b"null", b' {"a": []} ', nested(100)], [b"", b"{", b"NaN", b"1 2", b'"\xff"', nested(101)]),
    "type=object": ([b"{}"], [b"[]", b"1", b"null"]),
    "type=array": ([b"[]"], [b"{}", b'"[]"', nested(100_000)]),
    "min=-40": ([b"-40", b"1e9"], [b"-40.01", b"cold", b""]),
    "max=0.5": ([b"0.5", b"-1"], [b"0.51", b"nan"]),
    "max=9007199254740992": ([b"9007199254740992"], [b"9007199254740993"]),
    "class=str": ([b"hello"], [b"\xff"]),
    "class=dict": ([b"{}"], [b"[]"]),
}


@pytest.mark.parametrize("rule", VERDICTS)
def test_validator_passes_the_good_and_refuses_the_bad(rule):
    good, bad = VERDICTS[rule]
    assert [payload for payload in good + bad if judge(rule, payload) is None] == good


@pytest.mark.parametrize(
    "payload",
    [
        b'{"a":1,"a":2}',
        b'{"a":1,"\\u0061":2}',
        b'[{"x":{"a":1,"a":1}}]',
        b'{"t":"12:00","a":1,"a":2}',
        b'{"a":1,"a":"\\u003a"}',
        b'{"a":1,"a":"\\u003A"}',
    ],
)
def test_json_with_a_repeated_key_is_refused(payload):
    assert judge("type=json", payload).endswith("JSON with the key 'a' twice")


JSON = st.recursive(
    st.none() | st.integers() | st.text(':{["\\u003a'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(":a"), inner),
    max_leaves=8,
)


@given(JSON, JSON)
def test_repeats_are_told_from_colons_and_escapes(first, second):
    a, b = json.dumps(first), json.dumps(second).replace("::", "\\u003a:")
    assert judge("type=json", f'{{"x":{a},"y":{b}}}'.encode()) is None
    assert "twice" in judge("type=json", f'{{"x":{a},"x":{b}}}'.encode())


@given(st.sampled_from(list(VERDICTS)), st.binary(max_size=200))
def test_a_refusal_is_one_short_printable_line(rule, payload):
    reason = judge(rule, payload) or ""
    assert reason.isprintable()
    assert len(reason) < 400


def test_refusal_names_file_line_filter_rule_and_value(tmp_path):
    Path("constraints.ini").write_text("\n[sensors/+/temp]\n{\n    type=float\n    max=125\n}\n")
    rules = load_constraints(tmp_path / "constraints.ini").rules_for("sensors/7/temp")
    assert first_violation(rules, b"300") == "constraints.ini:5 sensors/+/temp: max=125, got 300"


def test_every_matching_block_applies():
    constraints = load("[#] { max_length=3 }\na/+ { type=int }\na/b { min=5 }\na/+ { max=7 }")
    assert [rule.line for rule in constraints.rules_for("a/b")] == [1, 2, 3, 4]
    assert [rule.line for rule in constraints.rules_for("a/c")] == [1, 2, 4]
    assert [rule.line for rule in constraints.rules_for("$own/topic")] == [1]


def test_length_is_judged_before_anything_is_parsed():
    assert "max_length=4, got 9 bytes" in judge("type=json\nmax_length=4", b"not JSON!")


def test_missing_file_is_an_error_and_an_empty_one_is_not(tmp_path):
    with pytest.raises(ConfigError, match=f"{tmp_path / 'constraints.ini'}: No such file.*an empty file"):
        load_constraints(Path("constraints.ini"))
    Path("constraints.ini").touch()
    assert load_constraints(Path("constraints.ini")).rules_for("t") == ()


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("  lenght=5", "constraints.ini:3:3: unknown rule 'lenght'; did you mean 'length'?"),
        ("type=flaot", "constraints.ini:3:6: type for t: unknown type 'flaot'; did you mean 'float'?"),
        ("length=-1", "'-1' is not a size"),
        ("max=1,5", "'1,5' is not a number"),
        ("min=1 max=2", "'1 max=2' is not a number"),
        ("class=byte[]", "for an array the JVM's name"),
        ("schema=absent.json", "absent.json: No such file"),
    ],
)
def test_bad_rule_stops_loading(rule, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        judge(rule, b"")


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("t {\nlength=5\nlength=6\n}", "constraints.ini:2: t can never pass: length=5 contradicts length=6 on line 3"),
        ("t { min=2 }\nt { max=1 }", "t can never pass"),
        ("[#] { max_length=4 }\na/+ { length=5 }", "a/+ can never pass"),
        ("t {\ntype=object\nmin=0\n}", "t can never pass"),
        ("t {\nclass=java.lang.String\nclass=java.lang.Long\n}", "t can never pass"),
        ("t { class=String }", "did you mean 'java.lang.String'?"),
        ("t { class=java.lang.Intger }", "did you mean 'java.lang.Integer'?"),
        ("sensors/* { min=0 }", "the wildcards are + and #"),
        ("sensors/ #\n{ min=0 }", "only topics that end in that character"),
        ("devices/{id}/temp { min=0 }", "the wildcards are + and #"),
        ("a/temp // degrees\n{ min=0 }", "all of this is one filter"),
        ("[a] [b] { min=0 }", "all of this is one filter"),
        ("topic=a/+ { min=0 }", "all of this is one filter"),
        ("# { max_length=2 }", "for every topic write [#]"),
        ("t {\nmin=0 ; max=125\n}", "constraints.ini:2: ; starts a comment"),
        ("t {}", "has no rules"),
    ],
)
def test_rule_that_looks_wrong_loads_with_a_warning(text, warning):
    [found] = load(text).warnings
    assert warning in found


def test_rules_that_can_pass_draw_no_warning():
    text = "a/+ { type=int }\na/# { type=json }\nb/+ { length=1 }\nb/+/c { length=2 }\nj { class=example.Reading }"
    assert load(text + '\n"living room/*" { min=0 }\n# old\n# {\n#   min=1 ; max=2\n# }').warnings == []


def test_schema_refusal_names_the_field():
    schema = {"properties": {"temp": {"type": "number"}}}
    assert judge_by_schema(schema, b'{"temp": 1}') is None
    assert "at '/temp': \"hot\" is not of type" in judge_by_schema(schema, b'{"temp": "hot"}')
    assert "which is not JSON" in judge_by_schema(schema, b"hot")


def test_schema_checks_formats():
    assert judge_by_schema({"format": "date"}, b'"2026-02-28"') is None
    assert judge_by_schema({"format": "date"}, b'"2026-02-30"')


def test_recursive_schema_survives_deep_payloads():
    schema = {"type": "array", "items": {"$ref": "#"}}
    assert judge_by_schema(schema, nested(100)) is None
    assert "is not of type" in judge_by_schema(schema, b"[" * 100 + b"1" + b"]" * 100)
    assert "nested more than 100 deep" in judge_by_schema(schema, nested(100_000))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"type": "object",\n}', r"s\.json:\d:\d+: not JSON"),
        ('{"type": "objet"}', "not a usable JSON Schema"),
        ('{"minimum": 1, "minimum": 2}', "the key 'minimum' twice"),
        ('{"pattern": "(?=a)"}', "linear time"),
        ("[]", "write an object"),
    ],
)
def test_bad_schema_stops_loading(text, message):
    Path("s.json").write_text(text)
    with pytest.raises(ConfigError, match=message):
        judge("schema=s.json", b"")


@pytest.mark.parametrize(
    ("schema", "warning"),
    [
        ({"requird": ["a"]}, "'requird' at '#' is no keyword and checks nothing; did you mean 'required'?"),
        ({"items": {"properties": {"a": {"maximun": 1}}}}, "'maximun' at '#/items/properties/a'"),
        ({"volts": "number"}, "fields go under 'properties'"),
        ({"format": "datetime"}, "datetime"),
        ({"required": ["a"]}, 'add "type": "object"'),
        ({"$schema": DRAFT_7, "items": {"$ref": "#", "minimum": 1}}, "'minimum' at '#/items' is ignored beside $ref"),
        ({"type": "object", "x-owner": "me", "properties": {"anything": {"default": {"at": "all"}}}}, None),
    ],
)
def test_what_a_schema_would_silently_ignore_draws_a_warning(schema, warning):
    Path("s.json").write_text(json.dumps(schema))
    assert [warning in found for found in load("t { schema=s.json }").warnings] == [True] * (warning is not None)


def test_mismatch_among_alternatives_is_explained_only_while_that_is_cheap():
    def node(kind):
        return {"type": "object", "properties": {"kind": {"const": kind}, "next": {"$ref": "#"}}}

    tree, optional = {"oneOf": [node("a"), node("b")]}, {"items": {"anyOf": [{"type": "null"}, {"items": False}]}}
    assert "at the top" in judge_by_schema(tree, b'{"kind":"a","next":1}')
    assert "too large or deep" in judge_by_schema(tree, b'{"kind":"a","next":' * 18 + b"1" + b"}" * 18)
    assert "at '/0'" in judge_by_schema(optional, b"[[1]]")
    assert "too large or deep" in judge_by_schema(optional, json.dumps([[1] * 50_000]).encode())


@pytest.mark.parametrize(
    ("items", "unique"),
    [
        ('1, true, "1", [1], {"1": 1}, null, "None"', True),
        ("9223372036854775807, 9223372036854775806", True),
        ("1, 1.0", False),
        ('{"a": 1, "b": [2]}, {"b": [2.0], "a": 1}', False),
    ],
)
def test_unique_items(items, unique):
    assert (judge_by_schema({"uniqueItems": True}, f"[{items}]".encode()) is None) is unique
    assert judge_by_schema({"uniqueItems": False}, f"[{items}]".encode()) is None


def test_schema_never_goes_to_the_network():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        with pytest.raises(ConfigError, match="can only point into the same file"):
            judge_by_schema({"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/s.json"}, b"1")
        with pytest.raises(BlockingIOError):
            server.accept()
