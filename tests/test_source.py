"""The size limit of orc.py, and the lint of the JavaScript inside it."""

import ast

import pytest
from support import programs
from support.home import ROOT

import orc

UNCOUNTED = (ast.expr_context, ast.operator, ast.boolop, ast.unaryop, ast.cmpop)
ESLINT_CONFIG = """
const load = require("module").createRequire(process.env.ESLINT);
module.exports = [
  load("@eslint/js").configs.recommended,
  {
    languageOptions: { sourceType: "script", globals: load("globals").browser },
    rules: { eqeqeq: ["error", "smart"], "no-var": "error", "prefer-const": "error" },
  },
];
"""


def is_docstring(node):
    return isinstance(node, ast.Expr) and isinstance(getattr(node.value, "value", None), str)


def test_orc_has_at_most_122_000_syntax_nodes():
    """A copied script is compiled at every run, which takes time in proportion to its nodes."""
    nodes = list(ast.walk(ast.parse((ROOT / "orc.py").read_text())))
    counted = sum(not isinstance(node, UNCOUNTED) for node in nodes)
    assert counted - 2 * sum(map(is_docstring, nodes)) <= 122_000


@pytest.mark.real
def test_the_pages_javascript_passes_eslint(home):
    eslint = programs.eslint()
    (home.project / "eslint.config.js").write_text(ESLINT_CONFIG)

    def lint(source):
        (home.project / "page.js").write_text(source)
        return home.run(eslint, "page.js", env={"ESLINT": str(eslint.resolve())}, code=None)

    done = lint(orc.JAVASCRIPT)
    assert done.returncode == 0, done.text
    assert "no-undef" in lint("misspelt();").stdout
