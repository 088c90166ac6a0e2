"""`kvrelay batch` as a real process, against a real cluster."""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import trustme

from kvctl.commands.batch.results import open_results, result_of
from kvctl.commands.batch.rows import BadRow, read_rows
from kvctl.commands.batch.server import Server
from kvrelay.errors import AbortedError, KvrelayError
from tests.support.cluster import empty_cluster, strict_cluster, two_workers, until
from tests.support.processes import KVRELAY


def completion(name, **body):
    body = {"prompt": f"Row {name}", "max_tokens": 4, "seed": 7, "ignore_eos": True} | body
    return {"custom_id": str(name), "method": "POST", "url": "/v1/completions", "body": body}


def chat(name):
    body = {"messages": [{"role": "user", "content": f"é\u2028{name}"}], "max_tokens": 4, "seed": 7}
    return completion(name) | {"url": "/v1/chat/completions", "body": body}


def jsonl(rows):
    return "".join(
        f"{row if isinstance(row, str) else json.dumps(row, ensure_ascii=False)}\n" for row in rows
    )


class Job:
    def __init__(self, folder):
        self.source, self.output = folder / "in.jsonl", folder / "out.jsonl"

    def write(self, rows):
        self.source.write_text(jsonl(rows), encoding="utf-8")

    def count(self):
        return self.output.read_bytes().count(b"\n") if self.output.exists() else 0

    def results(self):
        return [json.loads(line) for line in self.output.read_bytes().splitlines()]

    def record(self):
        """Gives each remaining row a result, with no server. Returns how many there were already."""
        with open_results(self.output, self.source) as results:
            for row in read_rows(self.source):
                if row.id in results.missing:
                    results.add(result_of(row, {"body": "é"}))
        return results.resumed

    @asynccontextmanager
    async def running(self, url, *flags):
        arguments = ["batch", "-i", self.source, "-o", self.output, "--url", url, *flags]
        process = await asyncio.create_subprocess_exec(
            *KVRELAY, *map(str, arguments), stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
        try:
            yield process
        finally:
            if process.returncode is None:
                process.kill()
            await process.wait()

    async def run(self, url, *flags):
        async with self.running(url, *flags) as process:
            return await outcome(process)

    async def assert_replies(self, http, rows):
        named = [result for result in self.results() if result["error"] is None]
        assert sorted(result["custom_id"] for result in named) == sorted(row["custom_id"] for row in rows)
        bodies = {result["custom_id"]: result["response"]["body"] for result in named}
        replies = await asyncio.gather(*(http.post(row["url"], json=row["body"]) for row in rows))
        for row, reply in zip(rows, replies, strict=True):
            assert bodies[row["custom_id"]]["choices"] == reply.json()["choices"]


async def outcome(process):
    out, err = await asyncio.wait_for(process.communicate(), 30)
    return SimpleNamespace(code=process.returncode, out=out.decode(), err=err.decode())


async def answer(server, row, on_retry):
    async with server.connection() as connection:
        return await server.answer(connection, row, on_retry)


@pytest.fixture(scope="module")
async def shared(tiny):
    async with strict_cluster(tiny) as cluster:
        yield cluster


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


async def test_each_bad_row_gets_one_error_and_harms_no_other(shared, job):
    good = [completion("a"), chat("b")]
    bad = [
        ("{oops", None, "not JSON"),
        ("{oops", None, "not JSON"),
        ("[1]", None, "not a JSON object"),
        ('{"a":' * 300 + "1" + "}" * 300, None, "nested too deeply"),
        (completion("x") | {"custom_id": None}, None, "custom_id: must be"),
        (completion("x") | {"custom_id": [1]}, None, "custom_id: must be"),
        (completion("a"), None, "custom_id: 'a' is already used on line 1"),
        (completion("c") | {"method": "GET"}, "c", "method: must be POST"),
        (completion("d") | {"url": "/v1/embeddings"}, "d", "url: must be"),
        (completion("e") | {"body": "Hi"}, "e", "body: must be"),
        (completion("f", stream=True), "f", "stream: not supported"),
        (completion("g", temperature=-1), "g", "temperature: "),
        (completion("i", prompt="x" * (17 << 20)), "i", "body: larger than"),
    ]
    job.write(good + [row for row, _, _ in bad])
    first = await job.run(f"{shared.url}/v1/", "--concurrency", 1)
    assert (first.code, first.err) == (0, "")
    assert "2 succeeded, 13 failed (0 from earlier runs" in first.out
    await job.assert_replies(shared.http, good)
    results = job.results()
    assert "2 succeeded, 13 failed (15 from earlier runs" in (await job.run(shared.url)).out
    assert job.results() == results
    assert list(results[0]) == ["id", "custom_id", "response", "error"]
    assert results[0]["response"]["body"]["id"] == f"cmpl-{results[0]['response']['request_id']}"
    for line, (result, (_, custom_id, cause)) in enumerate(zip(results[2:], bad, strict=True), 3):
        assert result["custom_id"] == custom_id
        assert result["error"]["message"].startswith(f"line {line}: {cause}")
    statuses = [result["response"]["status_code"] for result in results if result["response"]]
    assert statuses[:3] == [200, 200, 400]
    assert statuses[3:] in ([400], [413])


@pytest.mark.long
async def test_it_resumes_after_each_signal_and_a_torn_line(shared, job):
    rows = [completion(n) for n in range(12)]
    job.write(["{oops", *rows])
    steps = shared.prefill.steps
    for number, code, saved in [
        (signal.SIGINT, 130, 4),
        (signal.SIGTERM, 143, 7),
        (signal.SIGKILL, -9, 10),
    ]:
        steps.hold(lambda plan, saved=saved: job.count() == saved)
        async with job.running(shared.url, "--concurrency", 1) as process:
            await until(lambda: steps.holding)
            with pytest.raises(KvrelayError, match="another run is writing"):
                job.record()
            process.send_signal(number)
            stopped = await outcome(process)
        assert (stopped.code, job.count()) == (code, saved)
        assert code < 0 or stopped.err.startswith(f"interrupted; {saved} of 13 row(s) are saved")
        steps.release()
        await shared.clean()
    os.truncate(job.output, job.output.stat().st_size - 30)
    last = await job.run(shared.url)
    assert "12 succeeded, 1 failed (9 from earlier runs" in last.out
    assert job.count() == 13
    await job.assert_replies(shared.http, rows)


def replace_file(path):
    shutil.copy(path, spare := path.with_suffix(".new"))
    spare.replace(path)


def edit_in_place(path):
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(b'"0"'))
        file.write(b'"9"')


def grow(path):
    with path.open("a") as file:
        file.write(jsonl([completion("late")]))


@pytest.mark.parametrize("change", [Path.unlink, replace_file, edit_in_place, grow])
@pytest.mark.parametrize("which", ["source", "output"])
async def test_a_file_that_changes_under_a_run_fails_it_by_name(shared, job, which, change):
    job.write(completion(n) for n in range(2))
    steps, path = shared.prefill.steps, getattr(job, which)
    steps.hold(lambda plan: job.count() == 1)
    async with job.running(shared.url, "--concurrency", 1) as process:
        await until(lambda: steps.holding)
        change(path)
        steps.release()
        ended = await outcome(process)
    assert (ended.code, ended.out) == (1, "")
    assert f"{path} was changed or removed during the run" in ended.err
    assert "are saved" not in ended.err


async def test_one_file_holds_one_models_replies(shared, job):
    job.write([completion("a")])
    assert (await job.run(shared.url)).code == 0
    job.output.write_bytes(before := job.output.read_bytes().replace(b'"model":"tiny"', b'"model":"other"'))
    job.write(["{oops", completion("a"), completion("b")])
    refused = await job.run(shared.url)
    assert (refused.code, job.output.read_bytes()) == (1, before)
    assert "holds replies of 'other', but the router serves 'tiny'" in refused.err


def test_a_model_that_changes_during_a_run_stops_it(job):
    job.write([completion("a"), completion("b")])
    first, second = read_rows(job.source)
    with open_results(job.output, job.source) as results:
        results.add(result_of(first, {"body": {"model": "one"}}))
        with pytest.raises(KvrelayError, match="holds replies of 'one'"):
            results.add(result_of(second, {"body": {"model": "two"}}))
    assert job.count() == 1


async def test_one_file_holds_the_replies_of_one_set_of_weights(shared, job):
    job.write([completion(name) for name in "abc"])
    older, first, second = read_rows(job.source)
    server = Server(shared.url, None, None, 0)
    results = [await answer(server, row, print) for row in (older, first, second)]
    bodies = [result["response"]["body"] for result in results]
    weights_id = bodies[0].pop("system_fingerprint").partition("-")[0]
    assert weights_id == shared.decode.engine.weights_id
    for result in results[:2]:
        with open_results(job.output, job.source) as file:
            file.add(result)
    with open_results(job.output, job.source) as file:
        with pytest.raises(KvrelayError, match=f"holds replies of the weights {weights_id}"):
            file.add(result_of(second, {"body": bodies[2] | {"system_fingerprint": "other"}}))
        assert job.count() == 2
        file.add(results[2])


async def test_a_row_for_a_model_that_is_not_served_stops_it_and_stays_to_do(shared, job):
    job.write([completion("a", model="other")])
    stopped = await job.run(shared.url)
    assert (stopped.code, job.count()) == (1, 0)
    assert "'other' is not served here" in stopped.err


def test_the_order_of_a_rows_keys_does_not_matter(job):
    job.write(rows := [chat("a"), completion("b") | {"custom_id": None}])
    job.record()
    job.write(json.dumps(row, sort_keys=True) for row in rows)
    assert (job.record(), job.count()) == (2, 2)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps([completion("a"), completion("b")]), "one JSON array"),
        (json.dumps([completion("a")], indent=2), "one JSON array"),
        (f"[\n{json.dumps(completion('a'))},\n{json.dumps(completion('b'))}\n]\n", "one JSON array"),
        (json.dumps(completion("a"), indent=2), "line 1: not JSON"),
        ("custom_id,prompt\na,Hi\n", "line 1: not JSON"),
        ('{"prompt": "Hi"}\n', "line 1: custom_id"),
    ],
)
def test_an_input_in_another_format_is_refused_before_anything_is_written(job, text, cause):
    job.source.write_text(text)
    with pytest.raises(KvrelayError, match=f"{cause}.*JSONL"):
        job.record()
    assert not job.output.exists()


async def test_it_waits_out_a_lack_of_workers(tiny, job):
    job.write(rows := [completion(n) for n in range(5)])
    async with empty_cluster(tiny) as cluster:
        _, http = await cluster.add_router()
        gave_up = await job.run(cluster.url, "--retry-seconds", 0)
        assert (gave_up.code, job.count(), gave_up.err.count("\n")) == (1, 0, 1)
        assert "answered 503" in gave_up.err
        assert "run the command again" in gave_up.err
        async with job.running(cluster.url) as process:
            assert b"retrying" in await process.stderr.readline()
            cluster.routers[0].connections.connect([(await cluster.add_worker("prefill")).address])
            assert (await outcome(process)).code == 0
        await job.assert_replies(http, rows)


async def test_a_wrong_key_certificate_or_path_stops_it_at_once(tiny, job, tmp_path):
    authority, ca, pem = trustme.CA(), tmp_path / "ca.pem", tmp_path / "server.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    job.write([completion("a")])
    async with two_workers(
        tiny, router={"api_key": ["k"], "ssl_certfile": pem, "ssl_keyfile": pem}
    ) as cluster:
        for url, key, trusted, advice in [
            (cluster.url, "k", None, "check --ca-certs"),
            (cluster.url, "wrong", ca, "check --api-key"),
            (f"{cluster.url}/v2", "k", ca, "check that --url"),
        ]:
            with pytest.raises(KvrelayError, match=advice):
                await answer(Server(url, key, trusted, 60), next(read_rows(job.source)), pytest.fail)
        await job.run(cluster.url.replace("https", "http"), "--api-key", "k", "--ca-certs", ca)
    assert [result["response"]["status_code"] for result in job.results()] == [200]


async def test_a_queue_full_of_its_own_rows_is_waited_for_as_the_router_asks(tiny, job):
    job.write(completion(n) for n in range(4))
    async with strict_cluster(tiny, max_num_seqs=1, router={"max_queued_requests": 1}) as cluster:
        server, retries = Server(cluster.url, None, None, retry_seconds=1), {}
        cluster.prefill.steps.hold()

        def note(line):
            return lambda reason: retries.setdefault(line, []).append((time.monotonic(), reason))

        answers = asyncio.gather(*(answer(server, row, note(row.line)) for row in read_rows(job.source)))
        await until(lambda: answers.done() or any(len(times) > 1 for times in retries.values()))
        (first, reason), (second, _) = max(retries.values(), key=len)
        server._retry_seconds = 60  # The rest must not depend on the machine's speed.
        cluster.prefill.steps.release()
        assert [result["response"]["status_code"] for result in await answers] == [200] * 4
    assert "answered 429" in reason
    assert second - first >= 1


async def test_a_server_that_is_gone_is_retried_for_a_bounded_time(job):
    job.write([completion("a")])
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server, retries = Server(f"http://127.0.0.1:{closed.getsockname()[1]}", None, None, 0.5), []
        with pytest.raises(KvrelayError, match="gave up on line 1: no answer from"):
            await answer(server, next(read_rows(job.source)), retries.append)
    assert 1 <= len(retries) <= 4


@pytest.mark.parametrize("url", ["", "127.0.0.1:8000", "grpc://127.0.0.1:1", "http://", "http://a:99999"])
def test_a_malformed_url_is_refused(url):
    with pytest.raises(KvrelayError, match="--url: "):
        Server(url, None, None, 0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_from_windows_read_like_clean_ones(job, encoding):
    job.write(rows := [chat("a"), "{oops", completion("b", prompt="\x85\ufffd😀")])
    clean = [row.id for row in read_rows(job.source)]
    job.source.write_bytes(("\r\n" + jsonl(rows).rstrip().replace("\n", "\r\n \r\n")).encode(encoding))
    read = list(read_rows(job.source))
    assert [(row.id, row.line) for row in read] == list(zip(clean, [2, 4, 6], strict=True))
    assert [read[0].body, read[2].body] == [rows[0]["body"], rows[2]["body"]]


@pytest.mark.parametrize(("encoding", "junk"), [("utf-8", b"\xe9"), ("utf-16-le", b"\x00\xd8")])
def test_an_undecodable_line_costs_only_its_row(job, encoding, junk):
    data = jsonl([completion("a"), completion("b", prompt="@"), completion("c")]).encode(encoding)
    job.source.write_bytes(data.replace("@".encode(encoding), junk))
    first, second, third = read_rows(job.source)
    assert (first.body["prompt"], third.body["prompt"]) == ("Row a", "Row c")
    assert isinstance(second, BadRow)
    assert second.problem.startswith("undecodable bytes")


def test_an_output_cut_at_any_byte_is_completed(job):
    job.write([completion("a"), completion("b")])
    job.record()
    whole = job.output.read_bytes()
    for cut in [*(whole[:size] for size in range(len(whole))), whole[:-9] + b"\0" * 9]:
        job.output.write_bytes(cut)
        job.record()
        assert job.output.read_bytes() == whole


def test_rows_may_be_added_and_moved_but_not_edited(job):
    job.write([completion("a"), "{oops"])
    job.record()
    job.write([completion("b"), "{oops", completion("a")])
    assert (job.record(), job.count()) == (2, 3)
    job.write([completion("b"), "{oops", completion("a", seed=8)])
    with pytest.raises(KvrelayError, match=r"line 1 \(custom_id 'a'\) .* edited"):
        job.record()


@pytest.mark.parametrize(
    "content",
    [
        b"notes",
        b"notes\n",
        b'notes\n{"id":"batch_req_',
        b'{"id":"batch_req_1","custom_id":"a","respon',
        b'{"id":"batch_req_1","custom_id":"a","response":null,"error":null}',
        jsonl([completion("a")]).encode(),
    ],
)
def test_an_output_that_holds_something_else_is_left_alone(job, content):
    job.write([completion("a")])
    job.output.write_bytes(content)
    with pytest.raises(KvrelayError, match="choose another output file"):
        job.record()
    assert job.output.read_bytes() == content


def test_the_input_is_not_the_output_under_another_name(job):
    job.write([completion("a")])
    job.output.hardlink_to(job.source)
    with pytest.raises(KvrelayError, match="the same file"):
        job.record()


def test_the_command_line_starts_without_heavy_imports():
    check = "import sys, kvctl.cli; kvctl.cli.command_line()\n"
    check += "assert not {'httpx', 'numpy', 'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


async def test_a_row_that_kills_workers_is_sent_once(shared, job, monkeypatch):
    tries = []

    async def accept(*_):
        tries.append(1)
        raise AbortedError("workers were lost three times")

    monkeypatch.setattr(shared.routers[0], "_accept", accept)
    job.write([completion("killer")])
    await job.run(shared.url)
    [result] = job.results()
    assert (len(tries), result["error"]["code"]) == (1, "aborted")
