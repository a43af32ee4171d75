"""The agent that the A2A conformance kits test. docs/reference/interop.md says how to run them.

The kits choose a behaviour by how the messageId begins, and send one id many times.
"""

import asyncio

from moot import Agent, Context, Part, Rejected

agent = Agent("tck", "Does what the A2A conformance kits ask for.", dedupe=False)

FILE = {"filename": "output.txt", "media_type": "text/plain"}
# By the longest prefix that matches.
RESULTS = {
    "tck-artifact-text": "Generated text content",
    "tck-artifact-file": Part(bytes=b"Generated file content", **FILE),
    "tck-artifact-file-url": Part(url="https://example.com/output.txt", **FILE),
    "tck-artifact-data": {"key": "value", "count": 42},
    "tck-stream-001": "Stream hello from TCK",
    "tck-stream-003": "Stream task lifecycle",
    "tck-stream-ordering-001": "Ordered output",
    "tck-stream-artifact-text": "Streamed text content",
    "tck-stream-artifact-file": Part(bytes=b"Streamed file content", **FILE),
}


def waits(message_id):
    """The 0.3 kit names no behaviour, and goes on to continue or cancel the tasks it starts."""
    from_old_kit = "-message-" in message_id and not message_id.startswith("tck-")
    return from_old_kit or message_id.startswith(("tck-input-required", "tck-auth-required"))


@agent.reply
async def at_once(ctx: Context):
    if ctx.message.message_id.startswith("tck-message-response"):
        return "Direct message response"
    return None


@agent.skill(tags=["conformance"], examples=["Hello"])
async def conform(ctx: Context):
    """Behave as the messageId says."""
    asked = ctx.message.message_id
    if asked.startswith("test-resubscribe-message-id"):
        await asyncio.sleep(4)
        return "Slow answer"
    while waits(asked):
        asked = (await ctx.ask("More, please", auth="auth-required" in asked)).message_id
    if asked.startswith("tck-reject-task"):
        raise Rejected("Rejected, as asked")
    if asked.startswith("tck-stream-artifact-chunked"):
        await ctx.write("chunk-1 ")
        await ctx.write("chunk-2")
    await ctx.status("Hello from TCK", final=True)
    matching = [prefix for prefix in RESULTS if asked.startswith(prefix)]
    return RESULTS[max(matching, key=len)] if matching else None
