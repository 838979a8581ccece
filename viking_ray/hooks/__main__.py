"""`python -EP -m viking_ray.hooks CLIENT FOLDER`, with an event on stdin. Whatever goes wrong, the agent goes on."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE

from viking_ray.errors import FailedPrecondition, InvalidArgument
from viking_ray.hooks import events, spool
from viking_ray.hooks.home import Home
from viking_ray.hooks.piped_input import mark_piped_input
from viking_ray.hooks.places import place_of
from viking_ray.hooks.projects import project_at


def handle(home: Home, client: str, event: events.Event, payload: dict[str, object], warnings: list[str]) -> str:
    """Capture `event`, and return the context for the model. Messages for the user are appended to `warnings`.

    OpenClaw's plugin may send a prompt twice, and turn off `capture` in one `payload` and `recall` in the other.
    """
    if not (connection := home.connection()):
        return ""
    if event.kind == "prompt" and client != "openclaw":
        event = event._replace(text=mark_piped_input(event.text))
    event, project = event._replace(text=spool.cleaned(event.text)), project_at(event.folder, home)
    capture = event if payload.get("capture", True) else event._replace(text="")
    try:
        place = place_of(event.folder, home, project)
    except InvalidArgument:  # The capture waits until the rules are mended.
        spool.add(home, client, capture, project)
        raise
    unspooled = None
    try:
        session = spool.add(home, client, capture if place.capture else capture._replace(text=""), project)
    except FailedPrecondition as error:
        unspooled = spool.create_unspooled_capture(client, capture, project)
        session = unspooled.session
        warnings.append(f"viking-ray: {error} Until then, a long outage of the server loses messages.")
    try:
        if event.kind != "prompt" or not event.text.strip() or place.max_tokens <= 0 or not payload.get("recall", True):
            return ""
        from viking_ray.hooks.recall import recall
        from viking_ray.hooks.server_calls import run_with_timeout
        from viking_ray.hooks.slug_claims import claim_slug

        def recall_in_project() -> str:
            claimed = project if unspooled else claim_slug(home, connection, project, may_write=place.capture)
            claimed_place = place if claimed == project else place_of(event.folder, home, claimed)
            return recall(connection, client, claimed_place, claimed_place.session(session), event.text)

        return run_with_timeout(recall_in_project, max(place.wait_seconds, 1))
    finally:
        start_courier(home, unspooled)


def start_courier(home: Home, unspooled: spool.Capture | None) -> None:
    """Start the process that delivers `unspooled`, or with None, the captures on disk. It outlives the hook."""
    command = [sys.executable, "-E", "-P", "-m", "viking_ray.hooks.courier", str(home.folder)]
    courier = subprocess.Popen(command, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, cwd="/", start_new_session=True)
    assert courier.stdin
    with courier.stdin:
        if unspooled:
            courier.stdin.write(json.dumps(unspooled).encode())


def main(client: str, folder: str) -> None:
    home, payload, event, context, trouble = Home(Path(folder)), dict[str, object](), None, "", ""
    warnings: list[str] = []
    try:
        payload |= json.loads(sys.stdin.buffer.read().decode(errors="replace"))
        if event := events.parse(client, payload):
            context = handle(home, client, event, payload, warnings)
    except Exception as error:
        print(trouble := str(error), file=sys.stderr)
    print(events.reply(client, payload, context, " ".join(warnings)), end="")
    if trouble or (event and event.kind == "prompt" and payload.get("recall", True)):
        with suppress(Exception):
            home.note("hook", trouble)


if __name__ == "__main__":
    main(*sys.argv[1:3])
