"""The functions that the plugins rely on, against the source of the engines' PyPI releases."""

import sys

import pytest

import r4d
import r4d.sglang
import r4d.vllm
from engine_fixture import ENGINES, listen, need_engines
from programs import output
from r4d._engines import hooks


@pytest.mark.parametrize(
    ("site", "plugin"), [("site", r4d.vllm), ("later", r4d.vllm), ("site", r4d.sglang)]
)
def test_every_hook_has_the_name_and_signature_that_the_plugin_expects(site, plugin):
    need_engines()
    assert list(hooks.differences(ENGINES / site, plugin.SIGNATURES)) == []


@pytest.fixture
def engine(tmp_path, monkeypatch):
    """An engine called `toy`, whose one module must never be imported."""
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy/__init__.py").touch()
    (tmp_path / "toy/groups.py").write_text("class Group:\n def sum(self, x, *, dim=0): ...\n1 / 0")
    monkeypatch.syspath_prepend(tmp_path)
    return {"toy.groups": {"Group.sum": "self, x, dim"}}


@pytest.mark.parametrize(
    ("value", "is_on"), [("1", True), (" On ", True), ("0", False), ("False", False), ("", False)]
)
def test_the_variable_as_people_type_it(engine, monkeypatch, value, is_on):
    monkeypatch.setenv("R4D_TOY", value)
    assert hooks.should_load("toy", engine) == is_on


def test_a_misspelt_variable_is_an_error(engine, monkeypatch):
    monkeypatch.setenv("R4D_TOY", "ture")
    with pytest.raises(r4d.InvalidArgument, match="R4D_TOY is 'ture'"):
        hooks.should_load("toy", engine)


def test_an_unknown_engine_version_gets_one_warning_that_names_each_difference(engine, monkeypatch):
    monkeypatch.setenv("R4D_TOY", "1")
    logged = listen("toy.r4d")
    expected = {"toy.groups": {"Group.sum": "self, x", "Group.max": None}, "toy.gone": {"f": ""}}
    assert not hooks.should_load("toy", expected)
    [line] = logged()
    assert "Group.sum takes (self, x, dim), not (self, x)" in line
    assert "toy.groups has no Group.max" in line and "toy.gone has no f" in line


def test_a_plugin_that_is_not_asked_for_imports_neither_its_engine_nor_torch():
    program = """
import sys, r4d.sglang, r4d.vllm
r4d.sglang.register(), r4d.vllm.register()
print({"sglang", "torch", "vllm"} & set(sys.modules))"""
    assert output(sys.executable, "-c", program, R4D_VLLM="", R4D_SGLANG="0").strip() == "set()"
