"""The live page, in a real browser."""

import json
import re
import shutil
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import expect

from tests.support.browser import chromium, watched_page
from tests.support.cluster import empty_cluster, seeded, strict_cluster, until
from tests.support.models import random_prompt

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>\\n"} 7'


@pytest.fixture(scope="module")
async def browser():
    async with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
async def shared(tiny):
    async with strict_cluster(tiny, router={"served_model_name": MARKUP}) as cluster:
        yield cluster


@asynccontextmanager
async def live_page(browser, cluster, routes=None, prefix="", **options):
    """The page's clock stands still, so it polls only when the test calls `poll`."""
    async with watched_page(browser, f"{cluster.url}/{prefix}", **options) as page:
        for pattern, handler in (routes or {}).items():
            await page.route(pattern, handler)
        await page.clock.install(time=0)
        await page.clock.pause_at(60)
        await page.add_init_script(_WATCH_POLLS)
        await page.goto("./")
        await page.evaluate("polled")
        yield page


# A poll ends by setting the timer for the next.
_WATCH_POLLS = """{
    const setTimer = window.setTimeout;
    let ended;
    (window.awaitPoll = () => { window.polled = new Promise((resolve) => { ended = resolve; }); })();
    window.setTimeout = (callback, ms) => {
        if (callback.name === "poll") ended();
        return setTimer(callback, ms);
    };
}"""


async def poll(page):
    """Moves the page's clock on by a second, and waits until the page shows what it then read."""
    await page.evaluate("awaitPoll()")
    await page.clock.run_for(1000)
    await page.evaluate("polled")


async def fields(page, selector):
    pairs = "cells => cells.map(cell => [cell.dataset.field, cell.textContent])"
    return dict(await page.locator(f"{selector} [data-field]").evaluate_all(pairs))


async def legend(page, plot):
    return await page.locator(f"#{plot} .legend b").all_text_contents()


async def send(page, prompt, max_tokens=24):
    await page.get_by_label("Max tokens").fill(str(max_tokens))
    await page.get_by_label("Prompt", exact=True).fill(prompt)
    await page.keyboard.press("Enter")


async def finished_reply(page):
    """Returns its text and its seed."""
    await expect(page.locator("#outcome")).to_contain_text("seed")
    seed = re.search(r"seed (\d+)", await page.locator("#outcome").text_content())[1]
    return await page.locator("#reply").text_content(), int(seed)


def answering(body):
    """A route's handler. `body` makes the text, each time."""
    return lambda route: route.fulfill(body=body())


def events(*chunks):
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)


def delta(**message):
    return {"choices": [{"delta": message}]}


async def test_the_files_need_no_key_carry_a_policy_and_stay_out_of_the_schema(tiny):
    async with strict_cluster(tiny, router={"api_key": ["secret"]}) as cluster:
        for path, kind in (("/", "text/html"), ("/static/main.js", "text/javascript")):
            response = await cluster.http.get(path)
            assert response.headers["content-type"] == f"{kind}; charset=utf-8"
            assert response.headers["content-security-policy"].startswith("default-src 'none'")
        assert (await cluster.http.get("/static/missing.js")).status_code == 404
        paths = (await cluster.http.get("/openapi.json")).json()["paths"]
        assert not [path for path in paths if path == "/" or path.startswith("/static")]


async def test_the_figures_are_those_of_the_cluster(browser, shared):
    async with live_page(browser, shared) as page:
        before = (await shared.http.get("/status")).json()["workers"][1]
        for _ in range(2):  # The second finds the first in the prefix cache.
            await shared.client.generate(random_prompt(200), seeded(20))
        await shared.clean()
        await poll(page)

        status = (await shared.http.get("/status")).json()
        await expect(page.locator("#connection")).to_have_text("Live")
        summary = {"tokens": "40", "requests": "0", "queued": "0", "placement": "strict"}
        assert await fields(page, "#summary") == summary
        for worker in status["workers"]:
            expected = {"count": "1 worker", "id": worker["id"], "device": "cpu", "state": ""}
            expected |= {"running": "0", "waiting": "0", "blocks": "0 of 64 blocks"}
            for source in ("computed", "cached", "from_host", "from_disk", "from_peer", "received"):
                expected[source] = f"{worker[f'prompt_tokens_{source}']:,}"
            assert expected.items() <= (await fields(page, f"#{worker['role']}")).items()
        transfers = await fields(page, "#transfers")
        transferred = status["workers"][1]["kv_bytes_received"] - before["kv_bytes_received"]
        assert transfers["transport"] == "grpc"
        assert float(transfers["rate"]) == pytest.approx(transferred / 1e6, abs=0.005)
        assert float(transfers["rate"]) > 0

        await expect(page.locator("#plots path[d^=M]")).to_have_count(2 + 2 + 4 + 1)


async def test_percentiles_and_rates_cover_only_what_is_recent(browser, shared):
    def metrics(tokens, fast, slow, **kv_megabytes):
        buckets = {"0.01": 0, "0.02": fast, "0.1": fast, "0.2": fast + slow, "+Inf": fast + slow}
        lines = [f'vllm:generation_tokens_total{{model_name="m"}} {tokens}']
        lines += [f'vllm:time_to_first_token_seconds_bucket{{le="{le}"}} {n}' for le, n in buckets.items()]
        received = "kvrelay:worker_kv_bytes_received_total"
        lines += [f'{received}{{worker="{worker}"}} {mb}e+06' for worker, mb in kv_megabytes.items()]
        return "\n".join(lines)

    async def shown():
        await poll(page)
        tokens, transfers = await legend(page, "throughput"), await fields(page, "#transfers")
        return [*tokens, transfers["rate"], *await legend(page, "first-token")]

    text = metrics(5000, 0, 900, a=70, b=500)
    async with live_page(browser, shared, {"**/metrics": answering(lambda: text)}) as page:
        text = metrics(5060, 80, 920, a=76, b=506)
        assert await shown() == ["60", "12", "16.3 ms", "195 ms"]
        text = metrics(5060, 80, 920, a=82, c=9000)  # One worker leaves, and one joins with a past.
        assert await shown() == ["30", "9", "16.3 ms", "195 ms"]
        text = metrics(30, 0, 100, a=3, c=9000)  # Counters restart.
        assert await shown() == ["30", "7", "117 ms", "198 ms"]
        for _ in range(10):  # Past the window's edge, where rounding would decide.
            await poll(page)
        assert await shown() == ["0", "0", "\N{EN DASH}", "\N{EN DASH}"]


async def test_workers_come_change_and_go_and_the_router_is_lost_and_found(browser, shared):
    status = (await shared.http.get("/status")).json() | {"requests": 1200, "queued": 7}
    prefill, decode = status["workers"]
    busy = decode | {"id": MARKUP, "state": "draining", "device": "cuda:1", "running": 5, "waiting": 2}
    busy |= {"kv_blocks_used": 16, "utilization": 0.874, "bandwidth_bytes_per_second": 2.1e12}
    busy |= {"batch_size": 4.52}
    routes = {"**/status": answering(lambda: json.dumps(status))}
    phone = {"width": 360, "height": 700}
    async with live_page(browser, shared, routes, failed_requests=["REFUSED"], viewport=phone) as page:
        status["workers"] = [prefill, decode, busy]
        await poll(page)
        assert await fields(page, "#decode .worker:last-child") == {
            **{"id": MARKUP, "state": "draining", "device": "cuda:1", "running": "5", "waiting": "2"},
            **{"blocks": "16 of 64 blocks", "utilization": "87%", "bandwidth": "2.1 TB/s", "batch": "4.5"},
        }
        await expect(page.locator("#decode meter").last).to_have_js_property("value", 0.25)
        assert {"requests": "1,200", "queued": "7"}.items() <= (await fields(page, "#summary")).items()
        assert await page.evaluate("document.documentElement.scrollWidth") == phone["width"]

        await page.route("**/*", refuse := lambda route: route.abort("connectionrefused"))
        await poll(page)
        await expect(page.locator("#connection")).to_contain_text("Cannot reach the router")
        await send(page, "Hello")
        await expect(page.locator("#failure")).to_contain_text("The connection failed")

        status["workers"] = []
        await page.unroute("**/*", refuse)
        await poll(page)
        await expect(page.locator("#connection")).not_to_contain_text("Cannot reach the router")
        await expect(page.locator(".worker")).to_have_count(0)


async def test_a_worker_is_shown_in_the_pool_that_it_now_serves(browser, shared):
    status = (await shared.http.get("/status")).json()
    prefill, decode = status["workers"]
    status["workers"] = [prefill, decode | {"id": "turned", "current_role": "prefill"}, decode]
    async with live_page(browser, shared, {"**/status": answering(lambda: json.dumps(status))}) as page:
        assert await page.locator("#prefill code").all_text_contents() == [prefill["id"], "turned"]
        assert await page.locator("#decode code").all_text_contents() == [decode["id"]]


async def test_what_was_transferred_in_all_does_not_fall_when_a_worker_dies(browser, shared):
    status = (await shared.http.get("/status")).json()
    status["workers"][1]["kv_bytes_received"] = 5_000_000
    routes = {
        "**/status": answering(lambda: json.dumps(status)),
        "**/metrics": answering(lambda: 'kvrelay:kv_bytes_moved_total{model_name="m"} 5e+06'),
    }
    async with live_page(browser, shared, routes) as page:
        assert (await fields(page, "#transfers"))["transferred"] == "5 MB"
        status["workers"].pop()
        await poll(page)
        assert (await fields(page, "#transfers"))["transferred"] == "5 MB"


async def test_it_is_live_only_while_the_router_can_serve(browser, tiny):
    async def state():
        await poll(page)
        return await page.locator("#connection").text_content()

    async with empty_cluster(tiny) as cluster:
        await cluster.add_router(placement="strict")
        [router] = cluster.routers
        async with live_page(browser, cluster, failed_requests=["503"]) as page:
            assert await state() == "No workers"
            await cluster.add_worker("prefill")
            await until(lambda: router.worker_count)
            assert await state() == "Live"
            router.lifecycle.close()
            assert await state() == "Shutting down"


async def test_a_long_replys_end_stays_in_view_and_a_stage_that_did_not_happen_has_no_time(browser, shared):
    timings = {"queue_ms": 1, "prefill_ms": 20, "transfer_ms": 0, "second_token_ms": 5, "decode_ms": 900}
    last = {"choices": [{"delta": {}, "finish_reason": "stop", "timings": timings}], "seed": 1}
    stream = events(*[delta(content="line\n" * 20)] * 10, last) + "data: [DONE]\n\n"
    async with live_page(browser, shared, {"**/v1/chat/completions": answering(lambda: stream)}) as page:
        await send(page, "Hello")
        await finished_reply(page)
        below = await page.locator("#output").evaluate("o => o.scrollHeight - o.scrollTop - o.clientHeight")
        shown = await page.locator("#timings dd").all_text_contents()
        assert (below < 2, shown) == (True, ["1 ms", "20 ms", "\N{EN DASH}", "5 ms", "900 ms"])


async def test_the_prompt_box_gives_the_apis_reply_and_errors_behind_a_path_prefix(browser, shared):
    def proxy(route):
        return route.continue_(url=route.request.url.replace("/llm/", "/"))

    async with live_page(browser, shared, {"**/llm/**": proxy}, "llm/", failed_requests=["400"]) as page:
        await send(page, "Hello", max_tokens=9999)
        await expect(page.locator("#failure")).to_contain_text("max_tokens")

        await send(page, MARKUP)
        text, seed = await finished_reply(page)
        body = {"messages": [{"role": "user", "content": MARKUP}], "max_tokens": 24, "seed": seed}
        reply = (await shared.http.post("/v1/chat/completions", json=body)).json()
        assert text == reply["choices"][0]["message"]["content"]
        counts = "{prompt_tokens} tokens in, {completion_tokens} out".format(**reply["usage"])
        await expect(page.locator("#outcome")).to_contain_text(counts)
        await expect(page.locator("#timings dd")).to_have_text([re.compile(r"^[\d.,]+ m?s$")] * 5)
        await expect(page.locator("#timings")).to_be_visible()
        await expect(page.locator("#failure")).to_be_empty()


async def test_a_model_with_no_chat_template_completes_the_text(browser, tiny, tmp_path):
    base = shutil.copytree(tiny, tmp_path / "base", ignore=shutil.ignore_patterns("chat_template.*"))
    async with strict_cluster(base) as cluster, live_page(browser, cluster, failed_requests=["400"]) as page:
        await send(page, "Once upon")
        text, seed = await finished_reply(page)
        assert text == (await cluster.client.generate("Once upon", seeded(24, seed, ignore_eos=False))).text


async def test_a_reply_shows_as_it_comes_and_stopping_it_frees_the_workers(browser, shared):
    def endless(route):
        """The page draws no seed of its own, and a random reply could end at once or be blank."""
        letters = {"regex": "[a-z]{300}"}
        return route.continue_(post_data=route.request.post_data_json | {"structured_outputs": letters})

    async with live_page(browser, shared, {"**/v1/chat/completions": endless}) as page:
        shared.decode.steps.hold()
        try:
            await send(page, "Hello", max_tokens=300)
            await expect(page.locator("#reply")).to_have_text(re.compile("^[a-z]$"))
            await page.get_by_role("button", name="Stop").click()
            await expect(page.locator("#outcome")).to_have_text("Stopped")
            await until(lambda: not shared.routers[0].status().requests)
        finally:
            shared.decode.steps.release()
        await shared.clean()
        await expect(page.locator("#failure")).to_be_empty()
        await expect(page.get_by_role("button", name="Send")).to_be_enabled()


async def test_markup_stays_text_and_a_broken_stream_says_so(browser, shared):
    stream = events(delta(reasoning=MARKUP), delta(content=MARKUP), {"error": {"message": MARKUP}})
    async with live_page(browser, shared, {"**/v1/chat/completions": answering(lambda: stream)}) as page:
        await send(page, MARKUP)
        for place in ("#failure", "#reasoning", "#reply", "#model"):
            await expect(page.locator(place)).to_have_text(MARKUP)
            await expect(page.locator(place)).to_be_visible()
        await expect(page.locator("main img, main script")).to_have_count(0)
        await expect(page).to_have_title("kvrelay")

        stream = events(delta(content="Half a"))
        await send(page, "Hello")
        await expect(page.locator("#failure")).to_contain_text("ended early")
        await expect(page.locator("#reply")).to_have_text("Half a")
        await expect(page.locator("#thinking")).to_be_hidden()


async def test_the_page_asks_for_a_key_and_keeps_it_in_memory(browser, tiny):
    async def enter(key):
        await page.get_by_label("API key").fill(key)
        await page.get_by_role("button", name="Use key").click()

    async with (
        strict_cluster(tiny, router={"api_key": ["open-sesame"]}) as cluster,
        live_page(browser, cluster, failed_requests=["401"]) as page,
    ):
        urls = []
        page.on("request", lambda request: urls.append(request.url))
        await expect(page.get_by_label("API key")).to_have_attribute("type", "password")
        await enter("wrong")
        await expect(page.get_by_text("That key is not valid")).to_be_visible()
        await poll(page)
        await expect(page.locator(".worker")).to_have_count(0)
        await expect(page.get_by_label("API key")).to_have_value("wrong")
        await expect(page.get_by_label("API key")).to_be_focused()
        await page.get_by_label("Show").check()
        await expect(page.get_by_label("API key")).to_have_attribute("type", "text")

        await enter(" open-sesame ")
        await expect(page.get_by_label("API key")).to_be_hidden()
        await poll(page)
        await expect(page.locator(".worker")).to_have_count(2)
        await send(page, "Hello")
        await finished_reply(page)
        stored = await page.evaluate("JSON.stringify([localStorage, sessionStorage, document.cookie])")
        assert "sesame" not in f"{stored} {urls} {page.url} {await page.content()}"
