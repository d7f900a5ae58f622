from guards.table import GUARDS, ROOT


def test_each_guard_is_where_the_table_says_and_its_test_is_in_the_docs():
    docs = (ROOT / "docs/guarantees.md").read_text(encoding="utf-8")
    for guard in GUARDS:
        source = (ROOT / "src/strop" / guard.file).read_text(encoding="utf-8")
        assert source.count(guard.old) == 1, guard.fault
        compile(source.replace(guard.old, guard.new), guard.file, "exec")
        file, name = guard.test.partition("[")[0].split("::")
        assert f"def {name}(" in (ROOT / "tests" / file).read_text(encoding="utf-8"), guard.fault
        assert f"`{name}`" in docs, guard.fault
