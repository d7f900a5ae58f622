"""Nothing on the page is left untranslated."""

import ast
import re
from pathlib import Path

import pytest

import strop.ui
from strop.options.ui import UiOptions
from strop.ui import words
from strop.ui.folders import Folders
from strop.ui.page import build_page, labels_of

HAN = re.compile("[\u4e00-\u9fff]")


class Asked(dict):
    def get(self, english, default):
        return self.setdefault(english, default)


def english_texts(folder):
    """Those that building the page asks for, and those in the source, which views ask for later."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(words, "CHINESE", asked := Asked())
        page = build_page(Folders(UiOptions(runs_dir=str(folder))))
    texts = [text for labels in labels_of(page).values() for text in labels.values()]
    for path in sorted(Path(strop.ui.__file__).parent.rglob("*.py")):
        calls = [
            node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Call)
        ]
        given = [call.args[0] for call in calls if getattr(call.func, "id", None) == "t"]
        texts += [node.value for node in given if isinstance(node, ast.Constant)]
        assert path.name == "form.py" or all(isinstance(n, ast.Constant) for n in given)
    return list(dict.fromkeys([*texts, *asked]))


def test_every_text_has_a_translation_and_every_translation_a_text(tmp_path):
    texts = english_texts(tmp_path)
    assert len(texts) > 300
    assert [text for text in texts if text not in words.CHINESE] == []
    assert words.CHINESE.keys() - {*texts} == set()


def test_translations_are_chinese_and_keep_code_and_values():
    for english, chinese in words.CHINESE.items():
        assert HAN.search(chinese) or english in ("vLLM", "SGLang", "LMDeploy", "RLHF"), english
        for pattern in r"\{\w+\}", r"`[^`]+`":
            assert {*re.findall(pattern, english)} == {*re.findall(pattern, chinese)}, english


def test_values_in_a_text_stay_text():
    shown = words.t("Listening at `{url}`", url="<b>`{x}`")
    assert shown.count("<code>&lt;b&gt;`{x}`</code>") == 2
