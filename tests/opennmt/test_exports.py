"""States in the formats of other tools."""

import h5py
import numpy as np
import torch
import yaml

from onmt_gradlog import open_run


def test_lstmvis_export(project):
    project.stock(name="model", encoder_type="brnn")
    project.write("in.txt", "a b\tc d\n\nb a\n")
    project.command("trace", "-model", project.path(), "-src", "in.txt", "-output", "traced")
    project.command("export", "traced", "-format", "lstmvis", "-output", "vis")
    about, sentences = (
        yaml.safe_load(project.read("vis/lstm.yml")),
        open_run(project / "traced").sentences(3),
    )
    files, sequence = about["files"], about["word_sequence"]
    words = {
        int(n): word
        for word, n in map(
            str.split, project.read(f"vis/{files[sequence['dict_file']]}").splitlines()
        )
    }
    with h5py.File(project / "vis" / files[sequence["file"]]) as file:
        assert [words[number] for number in file[sequence["path"]]] == ["a", "b_c", "d", "b", "a"]
    with h5py.File(project / "vis" / files[about["states"]["file"]]) as file:
        assert {
            "type": "c_reverse",
            "layer": 1,
            "path": "encoder.l1_reverse.c",
            "transform": "none",
        } in about["states"]["types"]
        for state_type in about["states"]["types"]:
            np.testing.assert_array_equal(
                file[state_type["path"]],
                torch.cat([s.states[state_type["path"]] for s in sentences]),
            )
