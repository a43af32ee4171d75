// Calls an agent with @a2a-js/sdk and prints what it saw. Arguments: URL TOKEN TRANSPORT TEXT.
import { randomUUID } from "node:crypto";
import { SendMessageRequest, TaskState } from "@a2a-js/sdk";
import { ClientFactory, JsonRpcTransportFactory, RestTransportFactory } from "@a2a-js/sdk/client";
import { GrpcTransportFactory } from "@a2a-js/sdk/client/grpc";

const [url, token, transport, text] = process.argv.slice(2);
const Factory = {
  JSONRPC: JsonRpcTransportFactory,
  "HTTP+JSON": RestTransportFactory,
  GRPC: GrpcTransportFactory,
}[transport];
// Without the slash, the SDK drops the last segment of the path when it looks for the card.
const client = await new ClientFactory({ transports: [new Factory()] }).createFromUrl(`${url}/`);
const options = { serviceParameters: { Authorization: `Bearer ${token}` } };

const saying = (words, task) =>
  SendMessageRequest.fromJSON({
    message: {
      messageId: randomUUID(),
      role: "ROLE_USER",
      parts: [{ text: words }],
      taskId: task?.id,
      contextId: task?.contextId,
    },
  });
const send = (words, task) => client.sendMessage(saying(words, task), options);
const textOf = (holder) => holder.parts.map((part) => part.content.value).join("");
const result = (task) => task.artifacts.map(textOf).join("");

const sent = await send(text);
let [streamed, events] = ["", 0];
for await (const { payload } of client.sendMessageStream(saying(text), options)) {
  events += 1;
  if (payload.$case === "artifactUpdate") streamed += textOf(payload.value.artifact);
}
const asked = await send("ask");
const canceled = await client.cancelTask({ id: (await send("ask")).id }, options);
const seen = {
  sent: result(sent),
  stored: result(await client.getTask({ id: sent.id }, options)),
  streamed,
  events,
  question: textOf(asked.status.message),
  answered: result(await send("this one", asked)),
  canceled: canceled.status.state === TaskState.TASK_STATE_CANCELED,
};
process.stdout.write(JSON.stringify(seen), () => process.exit(0));
