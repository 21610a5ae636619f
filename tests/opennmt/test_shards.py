"""What only OpenNMT-py 1.x has: shards, and sources that are no text."""

import fractions

import numpy as np
import pytest
import torch

from onmt_gradlog import trace
from tests.support.plant import TWO_RANKS, two_ranks
from tests.support.project import VERSION
from tests.support.workspace import EVERY_STEP

pytestmark = [pytest.mark.core, pytest.mark.skipif(VERSION >= (2,), reason="needs OpenNMT-py 1.x")]

KEYS = {**EVERY_STEP, "gradlog_tensor_every": 0, "gradlog_sentences": "all", "train_steps": 15}


def sentences(project):
    run = project.run()
    return [sentence for step in run.state_steps for sentence in run.sentences(step)]


@pytest.mark.parametrize("shard_size", [20, 16])
@pytest.mark.parametrize("corpora", [1, 2])
def test_origins_are_true_lines_across_shards_and_filtered_lines(project, shard_size, corpora):
    project.pairs[shard_size - 1] = project.pairs[3] = ("a " * 9, "A")
    if shard_size == 16:  # No round number, so two shards must show it.
        project.pairs[shard_size - 1] = ("a", "A")
    data = {f"c{n}": project.write_corpus("train", project.pairs) for n in range(corpora)}
    keys = {"data": data, "shard_size": shard_size, "src_seq_length": 8, "pool_factor": 2}
    result = project.train(**KEYS, **keys, batch_size=5 * corpora)
    project.stock(train_steps=15, **keys, batch_size=5 * corpora)
    project.assert_same_weights(step=15)
    found = sentences(project)
    assert all(project.pairs[s.origin.line - 1][0] == " ".join(s.src) for s in found)
    assert {s.origin.corpus for s in found} == set(data) and max(s.origin.line for s in found) > 60
    assert not result.lines("cannot tell")


def test_where_the_size_of_a_shard_is_unclear_an_origin_names_its_shard(project):
    result = project.train(**KEYS | {"train_steps": 30}, shard_size=47)
    assert len(result.lines("names a sentence by its shard")) == 1
    starts = {"corpus_1": 0, "shards.train_corpus_1.1.pt": 47}
    for sentence in sentences(project):
        corpus, line = sentence.origin
        assert project.pairs[starts[corpus] + line - 1][0] == " ".join(sentence.src)
    assert set(project.run().lines()["corpus"]) == set(starts)


@pytest.mark.skipif(VERSION < (1, 2), reason="its producer of batches needs a GPU")
def test_origins_reach_the_ranks_from_the_process_that_reads(project):
    project.train(**KEYS, **TWO_RANKS, shard_size=20, prepare=two_ranks())
    found = sentences(project)
    assert all(project.pairs[s.origin.line - 1][0] == " ".join(s.src) for s in found)
    assert max(sentence.origin.line for sentence in found) > 40


def test_flags_alone_train_and_bad_data_is_told_its_cause(project):
    project.preprocess(train_src=["train.src"], train_tgt=["train.tgt"], save_data="plain")
    flags = "-save_model model -rnn_size 8 -word_vec_size 8 -train_steps 2 -log_all -data"
    project.launch(*flags.split(), "plain").wait()
    assert set(project.run().lines()["corpus"]) == {"train"}
    assert project.launch(*flags.split(), "absent").wait(2).lines("Run onmt_preprocess")
    torch.save(fractions.Fraction(1, 2), project / "plain.train.0.pt")
    result = project.launch(*flags.split(), "plain").wait(2)
    assert result.lines("holds a fractions.Fraction") and not result.lines("weights_only")


def test_word_features_are_traced(project):
    featured = [(" ".join(f"{word}￨x" for word in s.split()), t) for s, t in project.pairs]
    project.train(log_all=True, data={"c": project.write_corpus("featured", featured)})
    (sentence,) = trace(project.path(), ["a￨x b￨x"], ["A"]).sentences
    assert sentence.src == ["a", "b"] and len(sentence.states["encoder.l0.h"]) == 2
    with pytest.raises(ValueError, match="each word needs its features"):
        trace(project.path(), ["a b"], ["A"])


@pytest.mark.skipif(VERSION < (1, 2), reason="stock pads its vectors with integers, and crashes")
def test_vectors_record_gradients_and_updates_and_say_what_is_left_out(project):
    for number in range(10):
        np.save(project / f"{number}.npy", np.random.default_rng(number).random((4, 1, 6), "f4"))
    project.write_corpus("vec", [(f"{number}.npy", "A B") for number in range(10)])
    files = {"train_src": ["vec.src"], "train_tgt": ["vec.tgt"], "src_dir": "."}
    project.preprocess(**files, data_type="vec", save_data="vectors")
    keys = {"data": "vectors", "model_type": "vec", "feat_vec_size": 6}
    result = project.train(log_all=True, **keys)
    project.stock(**keys)
    project.assert_same_weights()
    assert result.lines("with vec input it records gradients and updates, but no hidden states")
    assert not result.lines("lost one sample")
    assert set(project.run().scalars()["kind"]) == {"grad", "applied_grad", "update", "weight"}
    words = "trace -model model_step_3.pt -src vec.src -output traced"
    assert project.command(*words.split(), expect=2).lines("reads vec input")
