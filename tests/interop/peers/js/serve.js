// An agent on @a2a-js/sdk with a signed card and one transport, which is its argument.
// It streams a text back word by word; or `ask`, or `wait`. It prints {url, jwks} once it listens.
import { generateKeyPairSync, randomUUID } from "node:crypto";
import { once } from "node:events";
import * as a2a from "@a2a-js/sdk";
import { AgentEvent, DefaultRequestHandler, InMemoryTaskStore } from "@a2a-js/sdk/server";
import { agentCardHandler, jsonRpcHandler, restHandler, UserBuilder } from "@a2a-js/sdk/server/express";
import express from "express";

const transport = process.argv[2];
const waiting = new Map();

function report(bus, ids, state, text) {
  const message = text && { ...ids, messageId: randomUUID(), role: "ROLE_AGENT", parts: [{ text }] };
  const status = { state: `TASK_STATE_${state}`, message };
  bus.publish(AgentEvent.statusUpdate(a2a.TaskStatusUpdateEvent.fromJSON({ ...ids, status })));
}

const echo = {
  async execute({ taskId, contextId, task, userMessage }, bus) {
    const [ids, text] = [{ taskId, contextId }, userMessage.parts[0].content.value];
    const opened = { id: taskId, contextId, status: { state: "TASK_STATE_SUBMITTED" } };
    bus.publish(AgentEvent.task(task ?? a2a.Task.fromJSON(opened)));
    report(bus, ids, "WORKING");
    if (text === "ask") return report(bus, ids, "INPUT_REQUIRED", "Which one?");
    if (text === "wait") return new Promise((stop) => waiting.set(taskId, { ids, stop }));
    text.split(" ").forEach((word, number) => {
      const artifact = { artifactId: "a", parts: [{ text: number ? ` ${word}` : word }] };
      const update = { ...ids, artifact, append: number > 0 };
      bus.publish(AgentEvent.artifactUpdate(a2a.TaskArtifactUpdateEvent.fromJSON(update)));
    });
    report(bus, ids, "COMPLETED");
  },
  async cancelTask(taskId, bus) {
    report(bus, waiting.get(taskId).ids, "CANCELED");
    waiting.get(taskId).stop();
  },
};

const app = express();
const server = app.listen(0, "127.0.0.1");
await once(server, "listening");
const url = `http://127.0.0.1:${server.address().port}`;

const { publicKey, privateKey } = generateKeyPairSync("ec", { namedCurve: "P-256" });
const sign = a2a.generateAgentCardSignature(privateKey, { alg: "ES256", kid: "js", typ: "JOSE" });
const card = await sign(
  a2a.AgentCard.fromJSON({
    name: "Café JS",
    description: "Says it back.",
    version: "1",
    supportedInterfaces: [{ url: `${url}/a2a`, protocolBinding: transport, protocolVersion: "1.0" }],
    capabilities: {
      streaming: true,
      extensions: [{ uri: "urn:example:odd", required: false, params: { "🙂": 0.000001 } }],
    },
    defaultInputModes: ["text/plain"],
    defaultOutputModes: ["text/plain"],
    skills: [{ id: "echo", name: "Echo", description: "Echo.", tags: ["echo"] }],
  }),
);

const requestHandler = new DefaultRequestHandler(card, new InMemoryTaskStore(), echo);
const handler = transport === "JSONRPC" ? jsonRpcHandler : restHandler;
app.use("/.well-known/agent-card.json", agentCardHandler({ agentCardProvider: requestHandler }));
app.use("/a2a", handler({ requestHandler, userBuilder: UserBuilder.noAuthentication }));
const jwk = { ...publicKey.export({ format: "jwk" }), kid: "js" };
console.log(JSON.stringify({ url, jwks: { keys: [jwk] } }));
