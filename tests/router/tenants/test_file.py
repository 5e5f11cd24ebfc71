"""What --config takes and refuses, and how it is reloaded."""

import json
from pathlib import Path

import pytest

from router.tenants import directory
from router.tenants.schema import read_roster
from scorer.classes import ServiceClass
from scorer.objectives import Objective
from tests.command import command
from tests.harness import rig
from tests.tenancy import bearer, config_file, digest, keyed, send

MANUAL = (Path(__file__).parents[3] / "docs" / "tenants.md").read_text()
EXAMPLE = MANUAL.split("```yaml\n")[1].split("```")[0]
LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


def read(text):
    return read_roster(text if isinstance(text, bytes) else text.encode(), Objective(7, 0.3, 0.2))


def test_the_manuals_example_takes_missing_times_from_the_flags():
    roster = read(EXAMPLE)
    shop = roster.tenants["shop"]
    assert shop.service_class == ServiceClass("interactive", 10, Objective(2, 0.3, 0.05), False, 30)
    assert (shop.weight, shop.requests_per_minute, shop.tokens_per_minute) == (2, 600, 2_000_000)
    assert set(shop.may_ask_for) == {"interactive", "default", "batch"}
    assert set(roster.others.may_ask_for) == {"default", "batch"}
    assert roster.require_keys


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + EXAMPLE.replace("\n", "\r\n\r\n").encode(),
        EXAMPLE.encode("utf-16"),
        "---\n"
        + EXAMPLE.replace(" 600", ' "600"').replace("2000000", "2e+06").replace("true", "'True'")
        + "---\n",
        EXAMPLE.replace("[batch]", "batch").replace("priority: 10", "priority: 10.0  # first"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(saved):
    assert read(saved) == read(EXAMPLE)


def test_json_with_tabs_and_yaml_with_merges_are_read():
    tenants = {"no": {"weight": 2, "tokens_per_minute": 9}, "007": {"weight": 3, "tokens_per_minute": 9}}
    merged = "tenants:\n  no: &usual {weight: 2, tokens_per_minute: 9}\n  007: {<<: *usual, weight: 3}"
    assert read(json.dumps({"tenants": tenants}, indent="\t")) == read(merged)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "classes:\n  a:\n    priorty: 1",
            "line 3: classes.a.priorty is not a known field; did you mean priority?",
        ),
        ("tenants:\n  a: {}\n  a: {}", "line 3: 'a' is already given on line 2"),
        ("tenants:\n  a:\n    weight: heavy", "line 3: tenants.a.weight must be a number from"),
        ("tenants: {a: {weight: nan}}", "weight must be a number"),
        ("tenants: {a: {requests_per_minute: 0}}", "must be a number from 1 to"),
        ("classes: {a: {priority: 1.5}}", "must be a whole number"),
        ("classes: {a: {background: maybe}}", "must be true or false"),
        ("classes: {a: {background: true, objective: {ttft: 1}}}", "cannot go with background"),
        ("classes: [a]", "line 1: classes must be a mapping"),
        (
            "tenants:\n  a:\n    may_ask_for:\n      - default\n      - gold",
            "line 5: tenants.a.may_ask_for names 'gold'",
        ),
        ("tenants: {a: {keys: [sk-hush]}}", "takes digests"),
        (
            f"tenants:\n a: {{keys: [{digest('k')}]}}\n b: {{keys: [{digest('k')}]}}",
            "line 3: tenants.b.keys has a key that a",
        ),
        ("tenants:\n a: {keys: []}\n b: {}", "line 3: tenants.b has no keys"),
        ("tenants: {a: {cache_salt: hush/hush}}", "cache_salt must be 1 to 96"),
        ('tenants: {"a\\nb": {}}', "needs a name"),
        ("tenants: {others: {}}", "stands for clients who are no tenant"),
        ("tenants:\n\ta: 1", "line 2: not valid YAML"),
        ("tenants: &a [*a]", "has no anchor"),
        ("a: 1\n---\nb: 2", "line 3: a second document"),
        ("# nothing", "the file is empty"),
        ("\n\0", "line 2: not text"),
        pytest.param("[" * 100, "nested more than 16", id="deep"),
        pytest.param(LAUGHS, "values, with aliases expanded", id="aliases"),
        pytest.param("#" * (2 << 20), "over 1 MiB", id="large"),
    ],
)
def test_a_bad_file_is_refused_in_one_line(tmp_path, text, cause):
    (path := tmp_path / "bad.yaml").write_text(text)
    result = command("check", path)
    assert (result.status, result.err.count("\n")) == (1, 1)
    assert cause in result.err and str(path) in result.err and "hush" not in result.err


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--config", "absent.yaml"),
        ("--max-wait", "soon"),
        ("--slo-ttft", "nan"),
        ("--slo-token", "-1"),
        ("--tenant-header", "X Tenant"),
        ("--pod-api-key", "hush\nhush"),
    ],
)
def test_serve_names_a_bad_flag(flag, value):
    result = command("serve", "--endpoint", "http://127.0.0.1:1", flag, value)
    assert result.status and result.err.count("\n") == 1 and "hush" not in result.err
    assert flag in result.err or value in result.err


async def test_a_key_from_the_command_opens_the_door(tmp_path):
    made = command("key", "--json").json
    path = config_file(tmp_path, tenants={"a": {"keys": [made["digest"]]}})
    assert command("check", path, "--json").json == {
        "classes": ["default"],
        "tenants": ["a"],
        "require_keys": True,
    }
    async with rig(1, config_file=path) as router:
        assert (await send(router, {"x-api-key": made["key"]})).status == 200


async def test_a_configmaps_swap_is_followed_and_a_bad_file_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(directory, "POLL_SECONDS", 0.01)
    warned = []
    monkeypatch.setattr(directory, "warn", lambda _, **fields: warned.append(fields["reason"]))

    def publish(version, **sections):
        (tmp_path / version).mkdir()
        config_file(tmp_path / version, **sections)
        (tmp_path / "..next").symlink_to(version)
        (tmp_path / "..next").replace(tmp_path / "..data")

    async def statuses():
        return [(await send(router, bearer(name))).status for name in "ab"]

    publish("1", tenants=keyed(a={}))
    (path := tmp_path / "config.yaml").symlink_to("..data/config.yaml")
    async with rig(1, config_file=path) as router:
        assert await statuses() == [200, 401]
        publish("2", tenants=keyed(b={"class": "gold"}))
        await router.shows("config_valid", 0)
        assert await statuses() == [200, 401]
        assert len(warned) == 1 and warned[0].startswith("line 1: tenants.b.class names 'gold'")
        publish("3", tenants=keyed(a={"keys": []}, b={}))
        await router.shows("config_reloads_total", 1)
        assert (await statuses(), await router.metric("config_valid")) == ([401, 200], 1)
        path.unlink()
        await router.shows("config_valid", 0)
        assert await statuses() == [401, 200]
