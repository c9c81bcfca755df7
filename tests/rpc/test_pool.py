"""A pool over real sockets, with renderers that only say where they are."""

import asyncio
import socket
from contextlib import AsyncExitStack

import grpc
import pytest

from foveal.errors import Crashed, StartupError, Unavailable
from foveal.resources.ports import free_ports
from foveal.rpc import pool as pools
from foveal.rpc import replica
from foveal.rpc.pool import ReplicaPool
from foveal.rpc.server import GrpcServer
from foveal.settings import Settings
from foveal.v1 import info_pb2, info_pb2_grpc, renderer_pb2, renderer_pb2_grpc


class Renderer:
    def __init__(self, number, role):
        self.number, self.role, self.go = number, role, asyncio.Event()
        self.template = ""

    async def Info(self, request, context):
        return info_pb2.InfoResponse(role=self.role, role_fingerprint=self.template)

    async def Render(self, request, context):
        if request.text == "wait":
            await self.go.wait()
        return renderer_pb2.RenderResponse(stop_token_ids=[self.number])


class World:
    """The name `renderers.test` has the loopback addresses in `listed`."""

    def __init__(self, held):
        self.held, self.listed, (self.port,) = held, [], free_ports(("127.0.0.1", 0))

    def look_up(self, host, port, *_):
        if host != "renderers.test":  # The check for a TLS mismatch connects to a replica that is down, by its address.
            assert host.startswith("127.0.0.")
            return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (host, port))]
        if not self.listed:
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (f"127.0.0.{number}", port)) for number in self.listed]

    async def start(self, number, role="ROLE_RENDERER"):
        server, renderer = grpc.aio.server(), Renderer(number, role)
        info_pb2_grpc.add_InfoServiceServicer_to_server(renderer, server)
        renderer_pb2_grpc.add_RendererServiceServicer_to_server(renderer, server)
        server.add_insecure_port(f"127.0.0.{number}:{self.port}")
        await server.start()
        self.held.push_async_callback(server.stop, None)
        self.listed.append(number)
        return renderer

    def pool(self, **settings):
        pool = ReplicaPool("renderer", "model", Settings("", renderer=f"renderers.test:{self.port}", **settings))
        self.following = asyncio.create_task(pool.follow())
        self.held.push_async_callback(pool.close)
        self.held.callback(self.following.cancel)
        return pool


@pytest.fixture
async def world(monkeypatch):
    async with AsyncExitStack() as held:
        monkeypatch.setattr(socket, "getaddrinfo", (world := World(held)).look_up)
        monkeypatch.setattr(pools, "_LOOKUP_SECONDS", 0.02)
        monkeypatch.setattr(replica, "_POLL_UP", 0.1)
        yield world


async def ask(pool, text=""):
    return (await pool.call(renderer_pb2.RenderRequest(text=text))).stop_token_ids[0]


async def until_answered_by(pool, numbers):
    async with asyncio.timeout(20):
        while {await ask(pool) for _ in range(30)} != numbers:
            pass


async def test_replicas_come_and_go_with_a_name_and_one_that_goes_finishes_its_calls(world):
    pool = world.pool()
    early = asyncio.create_task(ask(pool, "wait"))
    await asyncio.sleep(0.1)
    first = await world.start(1)
    await until_answered_by(pool, {1})
    await world.start(2), await world.start(3), await world.start(4, "ROLE_LLM")
    await until_answered_by(pool, {2, 3})  # The first is busy, and the last is no renderer.
    world.listed = [2]
    await until_answered_by(pool, {2})
    world.listed = []  # As when DNS is down.
    await asyncio.sleep(0.1)
    first.go.set()
    assert (await early, await ask(pool), pool.moves) == (1, 2, 0)


async def test_renderers_with_different_templates_do_not_mix_and_an_older_release_serves_beside_any(world, caplog):
    first, second, third, _older = [await world.start(number) for number in (1, 2, 3, 4)]
    first.template, second.template, third.template = "old", "old", "new"
    pool = world.pool()
    await until_answered_by(pool, {1, 2, 4})
    await asyncio.sleep(0.1)
    assert f"Not using the renderer at 127.0.0.3:{world.port}, which differs" in caplog.text
    second.template = "new"  # A rolling change takes effect with the majority.
    await until_answered_by(pool, {2, 3, 4})
    world.listed.remove(3)  # A tie changes nothing.
    await until_answered_by(pool, {2, 4})


async def test_a_long_outage_refuses_at_once(world):
    pool = world.pool(replica_wait=0.3)
    for most in (5, 0.1):
        async with asyncio.timeout(most):
            with pytest.raises(Unavailable, match="The renderer is unavailable"):
                await ask(pool)


async def test_only_wrong_replicas_stop_the_service(world):
    await world.start(1, "ROLE_LLM")
    world.pool()
    with pytest.raises(StartupError, match="given as the renderer is the llm"):
        await world.following


async def test_several_requests_that_kill_take_no_neighbour_with_them_whoever_calls(world):
    """The server runs the real `Isolation`. A crash is simulated by ending all of its calls."""
    settings, deaths = Settings("", port=world.port), []

    class Fragile:
        async def Render(self, request, context):
            async with self.server.work(request, context):
                await asyncio.sleep(0.05 if request.text == "poison" else 0.15)
                if request.text == "poison":
                    self.dead.set()
                    await asyncio.Future()
                return renderer_pb2.RenderResponse(stop_token_ids=[1])

    async def restart_for_ever():
        while True:
            life = Fragile()
            life.server, life.dead = GrpcServer("renderer", settings, "model"), asyncio.Event()
            life.server.add("RendererService", renderer_pb2_grpc.add_RendererServiceServicer_to_server, life)
            await life.server._start(life.server._server, "gRPC", world.port)
            try:
                await life.dead.wait()
                deaths.append(1)
            finally:
                await life.server._server.stop(None)

    world.listed, lives = [1], asyncio.create_task(restart_for_ever())
    world.held.callback(lives.cancel)
    callers = world.pool(), world.pool()
    for pool in callers:
        await ask(pool)
    texts = ["poison", "", "", "poison", "", ""]
    answers = await asyncio.gather(*map(ask, callers * 3, texts), return_exceptions=True)
    assert [type(answer) for answer in answers] == [Crashed if text else int for text in texts]
    assert len(deaths) <= 6
