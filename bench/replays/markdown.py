from collections.abc import Iterable, Sequence


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]], note: str = "") -> None:
    lines = [columns, ["---"] * len(columns), *rows]
    print(f"### {title}\n")
    print("\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines))
    print(f"\n{note}\n" if note else "", flush=True)


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"
