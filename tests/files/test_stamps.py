from loadbay.files import stamps


def test_each_of_thousands_of_files_is_read_once_until_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(stamps, "_SETTLED_NS", -(10**9))
    reads = []

    @stamps.until_changed
    def text_of(path):
        reads.append(path)
        return path.read_text()

    files = [tmp_path / str(number) for number in range(3000)]
    for file in files:
        file.write_text(file.name)
    for _ in range(2):
        assert [text_of(file) for file in files] == [file.name for file in files]
    assert reads == files

    files[7].write_text("longer")
    assert text_of(files[7]) == "longer"
