"""What the controller decides, with no Ray running."""

import json
import sys
import time
from collections import Counter
from pathlib import Path
from subprocess import PIPE
from types import SimpleNamespace

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from kvctl import ray as kvrelay_ray
from kvctl.processes.launch import Launch
from kvctl.ray import api, member, store
from kvctl.ray.autoscaler import Autoscaler
from kvctl.ray.deployment import KINDS, Deployment, check_options
from kvctl.ray.nodes import HEAD, Node, choose_node, may_start
from kvctl.ray.rollout import Goal, Seen, next_steps
from kvctl.ray.router_load import LoadMeter
from kvrelay.config import merge_settings, read_config
from kvrelay.errors import KvrelayError, StartupError
from kvrelay.settings import Settings
from tests.support.cluster import until
from tests.support.processes import started

EXAMPLES = Path(__file__).parents[3] / "deploy/ray"


def by_kind(values):
    return st.fixed_dictionaries(dict.fromkeys(KINDS, values))


def deployment(options=None, **settings):
    return Deployment.of(Settings(model="m", **settings), check_options(options or {}), has_gpus=False)


@given(by_kind(st.integers(0, 3)), by_kind(st.integers(0, 3)), by_kind(st.booleans()), st.randoms())
def test_a_rollout_reaches_its_goal_draining_one_at_a_time(before, after, has_room, rng):
    members = {
        f"{kind}{index}": Seen(f"{kind}{index}", kind, "old", "ready")
        for kind in KINDS
        for index in range(before[kind])
    }
    goals = {kind: Goal(after[kind], "new", has_room[kind]) for kind in KINDS}
    later = {"starting": "ready", "draining": "drained"}
    for turn in range(1000):
        steps = list(next_steps(goals, list(members.values()), is_linked=True))
        for index, (action, target) in enumerate(steps):
            if action == "start":
                members[f"{turn}/{index}"] = Seen(f"{turn}/{index}", target, "new", "starting")
            elif action == "drain":
                members[target] = members[target]._replace(state="draining")
            else:
                assert members.pop(target).state != "ready"
        assert sum(one.state == "draining" for one in members.values()) <= 1
        ready = Counter(one.kind for one in members.values() if one.state == "ready")
        assert sum(max(0, min(before[k], after[k]) - ready[k]) for k in KINDS) <= 1
        assert all(ready[kind] >= min(before[kind], after[kind]) for kind in KINDS if has_room[kind])
        if changing := [one for one in members.values() if one.state in later]:
            one = rng.choice(changing)
            members[one.name] = one._replace(state=later[one.state])
        elif not steps:
            break
    assert Counter(one[1:] for one in members.values()) == +Counter(
        {(k, "new", "ready"): after[k] for k in KINDS}
    )


def test_nothing_drains_until_routers_have_found_every_worker():
    members = [Seen("a", "decode", "old", "ready"), Seen("b", "decode", "new", "ready")]
    goals = {"decode": Goal(1, "new", True)}
    assert list(next_steps(goals, members, is_linked=False)) == []
    assert list(next_steps(goals, members, is_linked=True)) == [("drain", "a")]


def test_a_pool_follows_lasting_demand_within_its_bounds():
    plan = deployment({"decode": {"max_workers": 5}, "scale_up_seconds": 2, "cooldown_seconds": 5})
    scaler, sizes = Autoscaler(1, 0), []
    for now, demand in enumerate([0, 9, 0.5] + [9] * 9 + [0] * 4 + [None] + [0] * 30):
        scaler.follow(demand, plan.pools["decode"], plan, now)
        sizes.append(scaler.size)
    assert "".join(map(str, sizes)) == "111112224445" + "5" * 10 + "444444333333222222" + "1" * 7


def test_replicas_spread_and_leave_the_head_to_routers():
    pools = deployment().pools
    nodes = [Node("head", {"CPU": 4, HEAD: 1}), Node("a", {"CPU": 4}), Node("b", {"CPU": 4})]
    places = []
    for kind in ("router", "decode", "decode", "decode", "router"):
        (node := choose_node(pools[kind].template, nodes)).take(pools[kind].template)
        places.append(node.id)
    assert places == ["head", "a", "b", "head", "a"]


def test_a_router_waits_for_a_node_only_if_ray_cannot_put_it_beside_another():
    def may(options, total):
        template = deployment({"router": options}).pools["router"].template
        return may_start(template, [Node("a", {}, ["router"], total)])

    assert not may({}, {})
    assert not may({"resources": {"front": 1}}, {"front": 2})
    assert may({"resources": {"front": 1}}, {"front": 1})


def on_gpus(count, options=None, running=None, **settings):
    settings = Settings(model="m", prefill_workers=0, decode_workers=count, **settings)
    return Deployment.of(settings, check_options(options or {}), has_gpus=True, running=running)


@pytest.mark.parametrize(
    ("workers", "options", "settings", "count"),
    [
        (4, {}, {}, 1),
        (5, {}, {}, 2),
        (4, {}, {"tensor_parallel_size": 8}, 1),
        (16, {"decode": {"gpus": 0.25}}, {}, 1),
        (99, {}, {"device": "cpu"}, 1),
        (1, {"decode": {"max_workers": 48}, "router": {"max_replicas": 4}}, {}, 4),
        (999, {}, {}, 8),
        (999, {"router": {"cpus": 12.5}}, {}, 12),
        (999, {"router": {"cpus": 0.5}}, {}, 1),
        (1, {"router": {"cpus": 2}}, {"api_server_count": 3}, 3),
    ],
)
def test_a_routers_processes_fit_its_gpu_workers_and_its_cpus(workers, options, settings, count):
    router = on_gpus(workers, options, **settings).pools["router"].template
    assert router.api_server_count == count
    assert router.resources.get("memory", 0) == (count > 1) * (count + 1) * 256 * 2**20
    assert router.resources.get("CPU") == options.get("router", {}).get("cpus")


def test_only_an_up_that_needs_more_processes_replaces_routers_for_a_new_size():
    running = on_gpus(9)
    plans = [running.scaled({"decode": 99}), *(on_gpus(count, running=running) for count in (1, 16, 17))]
    kept = [
        plan.pools["router"].template.revision == running.pools["router"].template.revision for plan in plans
    ]
    assert kept == [True, True, True, False]
    assert on_gpus(1, running=running, max_queued_requests=5).pools["router"].template.api_server_count == 1


def test_grpc_clients_are_made_to_look_for_routers_that_scale():
    elastic = {"router": {"max_replicas": 2}}
    plans = deployment(), deployment(elastic), deployment(elastic, grpc_max_connection_age=5)
    assert [plan.settings.grpc_max_connection_age for plan in plans] == [None, 60, 5]


@pytest.mark.parametrize(("given", "launched"), [(None, 3), (5, 5)])
def test_a_nodes_cores_bound_only_the_default_number_of_processes(given, launched, monkeypatch):
    monkeypatch.setattr(member, "usable_cores", lambda: 3)
    monkeypatch.setattr("kvctl.processes.model_files.locate_model", lambda *_, **__: Path())
    template = on_gpus(99, api_server_count=given).pools["router"].template
    actor = SimpleNamespace(_template=template, _report=member.Report(host="127.0.0.1"))
    assert member.Member._launch(actor).settings.api_server_count == launched


def test_a_routers_load_counts_its_children_even_once_they_have_ended():
    spin = "import time\nwhile time.process_time() < 0.3: pass"
    with started(
        "sh", "-c", 'read _; "$@"; echo; read _', "sh", sys.executable, "-c", spin, stdin=PIPE
    ) as shell:
        began, meter = time.monotonic(), LoadMeter(shell.pid, 2)
        print(file=shell.stdin, flush=True)
        shell.stdout.readline()
        assert meter.read() * (time.monotonic() - began) == pytest.approx(0.3 / 2, rel=0.3)
        assert meter.read() == 0


def test_a_change_replaces_only_the_kinds_that_use_it():
    def changed(*options, **settings):
        pairs = zip(deployment().pools.values(), deployment(*options, **settings).pools.values(), strict=True)
        return [old.template.kind for old, new in pairs if old.template.revision != new.template.revision]

    assert changed(decode_workers=3) == []
    assert changed(max_queued_requests=5) == ["router"]
    assert changed(kv_cache_dtype="float32") == ["prefill", "decode", "throughput"]
    assert changed({"decode": {"settings": {"max-num-seqs": 3}}}) == ["decode"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ray_options": {"decode": {"gpu": 1}}}, "ray.decode.gpu: there is no such option"),
        ({"api_key_file": "/no/keys"}, "/no/keys"),
        ({"api_key": ["k alice"], "tenant_limit": ["alcie concurrent=1"]}, "did you mean 'alice'"),
        ({"name": "a b"}, "name = 'a b'"),
        ({"address": "ray://127.0.0.1:10001"}, "give the head's HOST:PORT"),
        ({"address": "127.0.0.1:1"}, "no Ray cluster answers at 127.0.0.1:1"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(KvrelayError, match=message):
        kvrelay_ray.up(**{"model": "m", "address": "127.0.0.1:1"} | arguments)


@pytest.fixture
def stored(monkeypatch):
    """Stands in for the key-value store of Ray's head."""
    values = {}

    def put(key, value, overwrite=True, *, namespace):
        if overwrite or key.encode() not in values:
            values[key.encode()] = value.encode()

    def delete(key, *, namespace):
        del values[key if isinstance(key, bytes) else key.encode()]

    stand_in = SimpleNamespace(
        _internal_kv_get=lambda key, namespace: values.get(key.encode()),
        _internal_kv_list=lambda prefix, namespace: [
            key for key in values if key.startswith(prefix.encode())
        ],
        _internal_kv_put=put,
        _internal_kv_del=delete,
    )
    monkeypatch.setattr(store, "internal_kv", stand_in)
    return values


def test_only_an_up_that_replaces_every_worker_changes_the_weights(stored, monkeypatch):
    members = []
    monkeypatch.setattr(api.ray, "cluster_resources", dict)
    monkeypatch.setattr(api, "_members", lambda name: members)
    for name in ("_connect", "_await", "check_room"):
        monkeypatch.setattr(api, name, lambda *_, **__: None)

    def up(options=None, **settings):
        kvrelay_ray.up(model="m", ray_options={"prefill": {"cpus": 2}} | (options or {}), **settings)
        return [store.load("default").pools[kind].template for kind in ("prefill", "decode")]

    def joins(template, weights_id):
        if is_taken := store.pin_weights("default", template, weights_id) == weights_id:
            members.append({"name": f"{template.kind}-{template.revision}-0", "state": "ready"})
            members[-1] |= {"kind": template.kind, "node": "", "resources": {}}
        return is_taken

    prefill, decode = up()
    assert joins(prefill, "old")
    assert [joins(one, "new") for one in (prefill, decode, *up())] == [False] * 4
    _, changed = up({"decode": {"cpus": 3}})
    assert [joins(changed, "new"), joins(changed, "old")] == [False, True]
    assert joins(up({"decode": {"settings": {"quantization": "int8"}}})[1], "rounded")
    assert [joins(one, "new") for one in (*up(max_num_seqs=3), prefill)] == [True, True, False]
    del members[:-2]  # The rollout has ended, so the first settings are a change again.
    assert all(joins(one, "newer") for one in up())
    store.delete("default")
    assert not stored


async def test_a_member_does_not_report_a_worker_with_other_weights(stored, tmp_path, monkeypatch):
    program, plan = tmp_path / "child", deployment()
    program.write_text("""#!/bin/sh\necho '{"address": "a", "weights_id": "new"}'\nexec cat > /dev/null\n""")
    program.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(program))
    monkeypatch.setattr(member.ray, "get_runtime_context", lambda: SimpleNamespace(get_node_id=str))
    monkeypatch.setattr(member.ray.util, "get_node_ip_address", str)
    monkeypatch.setattr(member.Member, "_launch", lambda _: Launch(settings=plan.settings, folder=tmp_path))
    store.save("default", plan)
    store.pin_weights("default", template := plan.pools["decode"].template, "old")
    actor = member.Member("default", template)
    await until(lambda: actor._report.state != "starting")
    report = await actor.report()
    assert (report.state, report.said) == ("failed", {})
    assert f"the model in {tmp_path} has changed" in report.problem
    await actor.stop()


def test_the_example_gets_one_api_key_for_all_its_routers(stored, tmp_path, monkeypatch, caplog):
    applied = []
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(api.ray, "cluster_resources", dict)
    for name in ("_connect", "_await"):
        monkeypatch.setattr(api, name, lambda *_, **__: None)
    monkeypatch.setattr(api, "_apply", lambda name, plan: applied.append(plan))
    for _ in range(2):
        kvrelay_ray.up(EXAMPLES / "kvrelay.yaml")
    path = tmp_path / "kvrelay/api-key"
    assert [plan.settings.api_key for plan in applied] == [path.read_text().split()] * 2
    assert str(path) in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"decode": {"settings": {"port": 1}}}, "ray.decode.settings.port"),
        ({"decode": {"max_workers": 1}}, "decode-workers = 2"),
        ({"router": {"replicas": 3, "max_replicas": 2}}, "ray.router.replicas = 3"),
    ],
)
def test_options_that_contradict_the_settings_are_named(options, message):
    with pytest.raises(StartupError, match=message):
        deployment(options, decode_workers=2)


def test_the_example_clusters_offer_what_the_example_config_needs():
    config = read_config(EXAMPLES / "kvrelay.yaml")
    plan = Deployment.of(merge_settings({}, config), check_options(config["ray"]), has_gpus=True)
    machines = yaml.safe_load((EXAMPLES / "cluster.yaml").read_text())["available_node_types"]
    for group in yaml.safe_load((EXAMPLES / "kuberay.yaml").read_text())["spec"]["workerGroupSpecs"]:
        template, _, most = plan.pools[group["groupName"]]
        own = json.loads(json.loads(group["rayStartParams"]["resources"]))
        limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
        assert Node("", own | {"CPU": int(limits["cpu"]), "GPU": int(limits["nvidia.com/gpu"])}).fits(
            template
        )
        assert machines[template.kind]["resources"] == own
        assert machines[template.kind]["max_workers"] == group["maxReplicas"] == most
