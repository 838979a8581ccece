"""Finds piped text in a prompt, as in `cat mail.txt | gemini -p "Summarise this"`.

Each client joins its standard input to its prompt argument, and tells a hook only the result. The client is an ancestor
of the hook's process, so its command line shows which part the user typed.
"""

from contextlib import suppress

from viking_ray.hooks.pastes import mark_as_pasted

_ANCESTOR_COUNT = 3  # A shell or a launcher may stand between the client and the hook.


def mark_piped_input(prompt: str) -> str:
    """If `prompt` begins or ends with one of the client's arguments on its own lines, mark the rest as pasted."""
    if "\n" not in prompt:
        return prompt
    arguments = _list_client_arguments()
    if prompt in arguments:
        return prompt
    for argument in sorted(arguments, key=len, reverse=True):
        if prompt.startswith(f"{argument}\n"):  # Claude Code and Codex.
            return f"{argument}\n{mark_as_pasted(prompt.removeprefix(argument).strip())}"
        if prompt.endswith(f"\n\n{argument}"):  # Gemini CLI.
            return f"{mark_as_pasted(prompt.removesuffix(argument).strip())}\n{argument}"
    return prompt


def _list_client_arguments() -> list[str]:
    import psutil  # Not at the top, so that a prompt of one line does not pay for the import.

    arguments: list[str] = []
    with suppress(psutil.Error):
        for process in psutil.Process().parents()[:_ANCESTOR_COUNT]:
            arguments += [argument.removeprefix("--prompt=").strip() for argument in process.cmdline()[1:]]
    return [argument for argument in arguments if argument]
