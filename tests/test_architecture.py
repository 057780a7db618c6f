import ast
import tomllib


def test_few_files_ask_which_target_it_is(root):
    packages = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["importlinter"]["root_packages"]

    def asks(path):
        nodes = (
            node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant | ast.Attribute)
        )
        return any(
            getattr(node, "value", None) == "kubernetes"
            or (getattr(node, "attr", "") == "target" and _of_a_place(node))
            for node in nodes
        )

    asking = {str(path.relative_to(root)) for name in packages for path in (root / name).rglob("*.py") if asks(path)}
    assert asking - {"components/stored.py"} == {  # which only names the families of providers
        "components/submission.py",
        "submission/platform.py",
        "targets/hosts.py",
        "stack_state/site.py",
    }


def _of_a_place(node):
    return ast.unparse(node.value).endswith(("platform", "site", "settings", "place"))
