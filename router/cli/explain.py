from typing import Annotated, Any

from typer import Argument

from router.cli.asking import AdminPort, AdminUrl, AsJson, ask


def explain(
    request_id: Annotated[str, Argument(help="The reply's X-Request-Id header.")],
    admin_url: AdminUrl = None,
    admin_port: AdminPort = 9090,
    as_json: AsJson = False,
) -> None:
    """Show why a recent request went where it did."""
    import json
    from urllib.parse import quote

    decision = ask(admin_url, admin_port, "/decisions/" + quote(request_id.strip() or " ", safe=""))
    if as_json:
        print(json.dumps(decision))
    else:
        _show(decision)


def _show(decision: dict[str, Any]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    # Wider than any row, so that a pod's name is never split.
    console = Console(markup=False, highlight=False, emoji=False, width=400)
    say = console.out
    status = f" (the pod answered {decision['status']})" if decision["status"] else ""
    say(f"Request {decision['id']}: {decision['outcome']}{status} after {decision['seconds']:.3f} s")
    say(f"Class: {decision['class']}. Tenant: {decision['tenant']}")
    if not decision["attempts"]:
        say("It was not sent to any pod.")
        return
    say(
        f"Prompt: about {decision['estimated_prompt_tokens']:,} tokens, "
        f"of which the first {decision['seen_tokens']:,} had been seen before"
    )
    say(f"Waited in the router: {decision['waited_seconds']:.3f} s. Retries: {decision['retries']}")
    for number, attempt in enumerate(decision["attempts"], 1):
        place = (
            attempt["pod"] and f"{attempt['pod']}, {attempt['predicted_tokens']:,} tokens predicted cached"
        )
        say(f"\nAttempt {number}: {place or 'not placed'}")
        if candidates := attempt["candidates"]:
            heads = ("match", "open", *candidates[0]["cost_parts"], "cost (s)")
            columns = (Column(head, justify="right") for head in heads)
            table = Table("  pod", *columns, box=box.SIMPLE_HEAD, padding=0)
            for each in candidates:
                table.add_row(
                    ("* " if each["pod"] == attempt["pod"] else "  ") + each["pod"],
                    f"{each['matched_tokens']:,}",
                    f"{each['requests']:.0f}",
                    *(f"{part:.3f}" for part in (*each["cost_parts"].values(), each["cost_seconds"])),
                )
            console.print(table)
        for each in attempt["excluded"]:
            say(f"Excluded {each['pod']}: {each['reason']}")
    counts = [
        f"{tokens:,} {name.removesuffix('_tokens')}"
        for name, tokens in decision["reported"].items()
        if tokens is not None
    ]
    say(f"Tokens that the engine reported: {', '.join(counts) or 'none'}")
    if decision["first_token_seconds"] is not None:
        say(f"First token after {decision['first_token_seconds']:.3f} s")
