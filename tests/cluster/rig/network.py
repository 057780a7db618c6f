"""Stand-ins for what carries bytes in a cluster: the kubelet's own server, and one proxy for every way in.

The real API server calls the first for logs and port-forwards. The second plays kube-proxy and Knative's gateway: it
reads the `Host` of a connection's first request and, as kube-proxy does, keeps that connection on one pod for good.
It hands every other host to `entrance`, the port of a real Traefik.
"""

import asyncio
import random
import re
import socket
import ssl
import threading
import time
from contextlib import suppress

from aiohttp import WSMsgType, web

from tests.cluster.rig import kserve
from tests.cluster.rig.client import path_of

GATEWAY_NAMESPACE = kserve.GATEWAY.split(".")[1]


class Network:
    def __init__(self, client, kubelet, certificate, entrance):
        self.client, self.kubelet, self.certificate, self.entrance = client, kubelet, certificate, entrance
        self._sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
        self.kubelet_port, self.proxy_port = (each.getsockname()[1] for each in self._sockets)
        # What the tests ask afterwards: the hosts that came through the proxy, and the pods that were forwarded to.
        self.hosts, self.forwarded = [], []
        self._loop = asyncio.new_event_loop()

    def __enter__(self):
        self._loop.run_until_complete(self._listen())
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def _close(self):
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _listen(self):
        application = web.Application()
        application.router.add_get("/containerLogs/{namespace}/{pod}/{container}", self._logs)
        application.router.add_get("/portForward/{namespace}/{pod}", self._port_forward)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(self.certificate, self.certificate.with_suffix(".key"))
        runner = web.AppRunner(application, access_log=None, handler_cancellation=True)
        await runner.setup()
        await web.SockSite(runner, self._sockets[0], ssl_context=tls).start()
        self._proxy_server = await asyncio.start_server(self._proxy, sock=self._sockets[1])

    def _pod(self, request):
        if pod := self.kubelet.find(request.match_info["namespace"], request.match_info["pod"]):
            return pod
        raise web.HTTPNotFound

    async def _logs(self, request):
        pod, container = self._pod(request), request.match_info["container"]
        path = pod.log(container, request.query.get("previous") == "true")
        if not path.exists():
            raise web.HTTPBadRequest(text="the container is waiting to start")
        response = web.StreamResponse()
        await response.prepare(request)
        with path.open("rb") as log, suppress(ConnectionError):
            await response.write(b"".join(log.readlines()[-int(request.query.get("tailLines", 0)) :]))
            while request.query.get("follow") == "true" and "running" in pod.statuses[container]["state"]:
                await asyncio.sleep(0.1)
                await response.write(log.read())
        return response

    async def _port_forward(self, request):
        port = int(request.query["port"])
        if request.match_info["namespace"] == GATEWAY_NAMESPACE:
            address = "127.0.0.1", self.proxy_port
        else:
            address = self._pod(request).address, port
        self.forwarded.append(request.match_info["pod"])
        reader, writer = await asyncio.open_connection(*address)
        channel = web.WebSocketResponse(protocols=["v4.channel.k8s.io"])
        await channel.prepare(request)

        async def pass_replies():
            with suppress(ConnectionError):
                while block := await reader.read(2**16):
                    await channel.send_bytes(b"\0" + block)
            await channel.close()

        with suppress(ConnectionError):
            for number in (b"\0", b"\1"):
                await channel.send_bytes(number + port.to_bytes(2, "little"))
        replies = asyncio.create_task(pass_replies())
        try:
            async for message in channel:
                if message.type == WSMsgType.BINARY:
                    writer.write(message.data[1:])
        finally:
            replies.cancel()
            writer.close()
        return channel

    async def _proxy(self, reader, writer):
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            head = await reader.readuntil(b"\r\n\r\n")
            host = re.search(rb"(?im)^host: *([^\r:]+)", head)[1].decode()
            self.hosts.append(host)
            if address := await asyncio.to_thread(self._destination, host):
                replies, requests = await asyncio.open_connection(*address)
                requests.write(head)
                await asyncio.gather(_copy(reader, requests), _copy(replies, writer))
            else:
                writer.write(b"HTTP/1.1 503 No Endpoints\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
        writer.close()

    def _destination(self, host):
        name, namespace = host.split(".")[:2] if ".svc" in host else self._mapped(host)
        if name is None:
            return "127.0.0.1", self.entrance
        service = self.client.get(path_of("v1", "Service", namespace, name))
        if not service:
            return None
        if service["spec"].get("externalName") == kserve.GATEWAY:
            return self._through_the_gateway(namespace, name)
        return self._ready(namespace, service["spec"]["selector"], service["spec"]["ports"][0]["targetPort"])

    def _mapped(self, host):
        for mapping in self.client.items("serving.knative.dev/v1beta1", "DomainMapping"):
            if mapping["metadata"]["name"] == host:
                return mapping["spec"]["ref"]["name"], mapping["metadata"]["namespace"]
        return None, None

    def _through_the_gateway(self, namespace, name):
        route = self.client.get(path_of("serving.knative.dev/v1", "Route", namespace, name))
        service = (route["spec"]["traffic"][0]["configurationName"] if route else name).removesuffix("-predictor")
        awake = {"metadata": {"annotations": {kserve.ASLEEP: None}}}
        self.client.merge(path_of(kserve.VERSION, "InferenceService", namespace, service), awake)
        deadline = time.monotonic() + 120
        while not (address := self._ready(namespace, {kserve.LABEL: service}, 8080)) and time.monotonic() < deadline:
            time.sleep(0.1)
        return address

    def _ready(self, namespace, selector, port):
        pods = [pod for pod in list(self.kubelet.pods.values()) if pod.ready and not pod.ending.is_set()]
        pods = [pod for pod in pods if pod.place[0] == namespace and selector.items() <= pod.labels.items()]
        return (random.choice(pods).address, port) if pods else None


async def _copy(reader, writer):
    with suppress(ConnectionError):
        while block := await reader.read(2**16):
            writer.write(block)
            await writer.drain()
    writer.close()
