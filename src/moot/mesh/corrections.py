"""Defines what an operator and a gateway exchange about wrongly routed requests."""

from datetime import datetime

from msgspec import Struct

PATH = "/admin/corrections"


class NewCorrection(Struct, forbid_unknown_fields=True, rename="camel", omit_defaults=True):
    """A request, given by its task or its text, and where it should have gone."""

    task: str = ""
    task_agent: str = ""  # needed only if several agents have a task with that id
    text: str = ""
    user: str = ""  # who wrote `text`, if not the operator
    agent: str = ""
    skill: str = ""
    none: bool = False  # No agent fits.


class Correction(Struct):
    """Where requests like `text` belong. With no agent, they belong nowhere."""

    id: str
    text: str
    agent: str
    skill: str
    created: datetime
    task: str = ""
    user: str = ""  # Erasing this user removes the correction.
    applies: bool = True  # It does not while no card in the mesh has its skill.
