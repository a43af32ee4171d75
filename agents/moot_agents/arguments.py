"""A tool's arguments from a message, asking for those that are missing."""

from typing import Any

from moot import Context
from moot.tools.form import Form
from moot.tools.types import Tool


async def gather_arguments(ctx: Context, tool: Tool) -> dict[str, Any]:
    form = Form(tool.input_schema)
    problem = form.take_request(ctx.message)
    while missing := form.missing():
        others = f" It also needs {', '.join(missing[1:])}." if missing[1:] else ""
        question = f"{tool.name} needs {form.describe(missing[0])}.{others} What is {missing[0]}?"
        answer = await ctx.ask(problem + question)
        problem = form.take_answer(missing[0], answer.text if answer.data is None else answer.data)
    return form.values
