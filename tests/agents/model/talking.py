from moot import TaskState


def question(reply):
    assert reply.state is TaskState.INPUT_REQUIRED, reply
    return reply.text


def result(reply):
    assert reply.state is TaskState.COMPLETED, reply
    return reply.text


def reason(reply):
    assert reply.state is TaskState.FAILED, reply
    return reply.text


async def answer(client, reply, content):
    question(reply)
    return await client.send(content, task_id=reply.task_id)
