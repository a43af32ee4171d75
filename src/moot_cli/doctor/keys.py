"""Checks the state folder's keys and certificates, and the services that ran from it."""

import os
import shlex
import stat
import sys
import time
from contextlib import suppress
from pathlib import Path

from cryptography import x509

from moot.protocol.errors import UsageError
from moot.settings import Settings
from moot.trust import tls
from moot.trust.authority import authority_path
from moot.trust.keyring import enrolled
from moot.trust.keys import NAME, Key
from moot_cli.doctor.findings import Report
from moot_cli.state import address

_RENEWS = "a running service renews its own through the gateway; start both, and read its log"


def check_keys(report: Report, state: Path) -> dict[str, Key]:
    """Gives the keys that can be read, by name."""
    keys = {}
    for path in sorted((state / "keys").glob("[!.]*.pem")):
        try:
            keys[path.stem] = Key.read(path)
        except UsageError as error:
            advice = "restore it from a backup, or delete it and enrol a new one (`moot invite`)"
            report.problem("key", path, str(error), advice)
        else:
            if _check_private(report, path):
                report.ok("key", path, "kept private")
    for path in (authority_path(state), *sorted((state / "tls").glob("[!.]*.pem"))):
        if path.exists():
            _check_private(report, path)
    for path in (*(state / "keys").glob("[!.]*"), *(state / "trusted").glob("[!.]*.json")):
        _check_owner(report, path, state)
    try:
        enrolled(state)
    except UsageError as error:
        report.problem("key", state / "trusted", str(error), "restore that file, or delete it")
    return keys


def _check_owner(report: Report, path: Path, state: Path) -> None:
    """Root can read a file that the service, which owns the state folder, cannot."""
    with suppress(OSError):  # That is reported where the file is read.
        owner, found = state.stat().st_uid, path.stat()
        if owner not in (0, found.st_uid) and not found.st_mode & (stat.S_IRGRP | stat.S_IROTH):
            advice = f"chown {owner} {shlex.quote(str(path))}"
            report.problem("key", path, "the state folder's owner cannot read it", advice)


def _check_private(report: Report, path: Path) -> bool:
    if not _is_exposed(path):
        return True
    advice = f"chmod 600 {shlex.quote(str(path))}; if others may have read it, replace it"
    report.problem("key", path, "other users can read it", advice)
    return False


def _is_exposed(path: Path) -> bool:
    # A container's secret is on a read-only mount, and has whatever mode its platform gave it.
    if sys.platform == "win32" or os.statvfs(path).f_flag & os.ST_RDONLY:
        return False
    folders = path.resolve().parents[:2]
    return any(
        path.stat().st_mode & read and all(each.stat().st_mode & enter for each in folders)
        for read, enter in ((stat.S_IRGRP, stat.S_IXGRP), (stat.S_IROTH, stat.S_IXOTH))
    )


def check_certificates(report: Report, settings: Settings) -> None:
    state = settings.folder
    issued = (path for path in sorted((state / "tls").glob("*.pem")) if NAME.fullmatch(path.stem))
    advice = dict.fromkeys(issued, _RENEWS)
    if tls.ca_path(state).exists():
        advice[tls.ca_path(state)] = "delete keys/mesh.ca at the gateway, and invite agents again"
    if settings.tls_cert:
        advice[Path(settings.tls_cert).expanduser()] = "renew it; services read the file again"
    for path, remedy in advice.items():
        try:
            held = x509.load_pem_x509_certificate(path.read_bytes())
        except (OSError, ValueError):
            report.problem("certificate", path, "it is not a readable certificate", "replace it")
            continue
        if held.not_valid_before_utc.timestamp() > time.time():
            report.problem("certificate", path, "not valid yet", "check this machine's clock")
        else:
            report.certificate(path, held.not_valid_after_utc.timestamp(), remedy)


def check_processes(report: Report, state: Path) -> None:
    """A service that stops in good order takes its file with it."""
    for path in sorted((state / "run").glob("*.json")):
        if address(state, path.stem) is None:
            advice = f"read its log and start it again; if it is gone for good, delete {path}"
            report.problem("reachable", path.stem, "it was killed, or has crashed", advice)
