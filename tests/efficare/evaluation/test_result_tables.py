from types import SimpleNamespace

import numpy as np

from efficare.evaluation.result_tables import Table, compare_rows, format_markdown_table, write_comparison
from efficare.tasks.builtin import MORTALITY
from tests.support.commands import read_json

NAME = "a|b\n<i>[c]"
ESCAPED_NAME = r"a\|b \<i>\[c]"


def test_markdown_table_escapes_header_cells_and_note():
    markdown = format_markdown_table(Table([NAME, "AUROC"], [[NAME, "0.5"]], note=NAME))
    assert markdown == f"| {ESCAPED_NAME} | AUROC |\n|---|---|\n| {ESCAPED_NAME} | 0.5 |\n\n{ESCAPED_NAME}\n\n"


def test_markdown_table_without_rows_has_only_its_note():
    assert format_markdown_table(Table([], [])) == ""
    assert format_markdown_table(Table(["Site"], [], note="Suppressed.")) == "Suppressed.\n\n"


def test_ablation_markdown_escapes_task_title_row_title_and_notes(tmp_path):
    task = SimpleNamespace(name="task", title=NAME, has_utility=False, kind=MORTALITY.kind)
    replicates = dict.fromkeys(task.kind.primary_metrics.values(), np.full(1001, 0.5))
    write_comparison(tmp_path, [task], compare_rows({NAME: {task.name: [replicates]}}), [NAME])
    header, _, row, *_, note = (tmp_path / "results.md").read_text().splitlines()
    assert header.startswith(f"| {ESCAPED_NAME} |")
    assert row.startswith(f"| {ESCAPED_NAME} | 0.500 (0.500, 0.500) |")
    assert note == ESCAPED_NAME
    assert list(read_json(tmp_path / "results.json")[task.name]) == [NAME]
