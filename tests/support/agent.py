"""An agent on the official A2A SDK's server, which speaks both 1.0 and 0.3."""

import asyncio
import socket
import threading
import warnings

import uvicorn

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from a2a.helpers.proto_helpers import new_task_from_user_message, new_text_message
    from a2a.server.agent_execution import AgentExecutor
    from a2a.server.request_handlers import DefaultRequestHandler
    from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
    from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
    from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill, Part
    from starlette.applications import Starlette

from tests.support.project import wait_until


class Agent(AgentExecutor):
    def __init__(self, version):
        self.heard = []
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}"
        card = AgentCard(
            name="echo",
            description="Echoes",
            version="1",
            supported_interfaces=[
                AgentInterface(
                    url=f"{self.url}/rpc", protocol_binding="JSONRPC", protocol_version=version
                )
            ],
            capabilities=AgentCapabilities(),
            default_input_modes=["text/plain"],
            default_output_modes=["text/plain"],
            skills=[AgentSkill(id="echo", name="echo", description="Echoes", tags=["echo"])],
        )
        handler = DefaultRequestHandler(self, InMemoryTaskStore(), card)
        routes = create_agent_card_routes(card) + create_jsonrpc_routes(
            handler, "/rpc", enable_v0_3_compat=version == "0.3"
        )
        self._server = uvicorn.Server(
            uvicorn.Config(Starlette(routes=routes), log_level="critical", ws="none")
        )
        self._thread = threading.Thread(
            target=self._server.run, args=([self._socket],), daemon=True
        )
        self._thread.start()
        wait_until(lambda: self._server.started)

    def close(self):
        self._server.should_exit = True
        self._thread.join()

    async def execute(self, context, event_queue):
        text = context.get_user_input()
        self.heard.append((text, context.context_id, context.task_id))
        if text == "direct":
            await event_queue.enqueue_event(new_text_message("at once"))
            return
        await event_queue.enqueue_event(new_task_from_user_message(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        await task.start_work()
        await asyncio.sleep(600 if text == "hang" else 0.1)
        ends = {"fail": task.failed, "reject": task.reject, "ask": task.requires_input}
        if text in ends:
            await ends[text](task.new_agent_message([Part(text="because")]))
        else:
            await task.add_artifact([Part(text="echo: "), Part(text=text)])
            await task.complete()

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()
