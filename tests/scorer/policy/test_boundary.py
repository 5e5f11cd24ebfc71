import ast
from pathlib import Path

import scorer.policy


def test_the_policy_reaches_caches_only_through_their_view():
    """import-linter forbids the imports, but an attribute needs none."""
    files = Path(scorer.policy.__file__).parent.glob("*.py")
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    assert "cache" in attributes
    assert not attributes & {"ledger", "audit", "claim", "path", "_path", "_leaf", "tree", "_tree"}


def test_the_policy_has_few_constants():
    """0, 1 and 2 are left out: they count, halve and square."""
    files = Path(scorer.policy.__file__).parent.glob("*.py")
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    named = [
        node.value
        for node in nodes
        if isinstance(node, ast.AnnAssign) and ast.unparse(node.annotation) == "Final"
    ]
    numbers = [node for node in nodes if isinstance(node, ast.Constant) and type(node.value) in (int, float)]
    assert 0 < len([node for node in numbers if node in named or node.value not in (0, 1, 2)]) <= 25
