import json
import math
import pickle
import re

import jax
import numpy as np
import pytest

from jaxgen import Sampling
from jaxgen.recommended import read_recommended
from jaxgen.settings import FIELDS


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"repetition_penalty": 0}, "above 0.*1 is neutral; frequency_penalty is the one"),
        ({"repetition_penalty": 1e-50}, "repetition_penalty must be"),
        ({"temprature": 1}, "Did you mean temperature .*at least 0"),
        ({"max_new_tokens": 5}, "Did you mean max_tokens"),
        ({"colour": None}, "no sampling field colour"),
        ({"temperature": math.nan}, "temperature must be a finite number of at least 0"),
        ({"temperature": math.inf}, "temperature must be"),
        ({"temperature": 10**400}, "temperature must be"),
        ({"temperature": "0.5"}, "temperature must be"),
        ({"top_p": 1.5}, "top_p must be a number from 0 to 1"),
        ({"min_p": -0.1}, "min_p must be a number from 0 to 1"),
        ({"top_k": -2}, "top_k must be a whole number of at least -1"),
        ({"top_k": 2.5}, "top_k must be a whole number"),
        ({"top_k": True}, "top_k must be a whole number"),
        ({"frequency_penalty": 2.1}, "from -2 to 2"),
        ({"presence_penalty": -3}, "from -2 to 2"),
        ({"seed": -1}, "seed must be.*fresh"),
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"min_tokens": 4, "max_tokens": 3}, r"min_tokens \(4\).*max_tokens \(3\)"),
        ({"stop": ""}, "stop must be"),
        ({"stop": [7]}, "stop must be"),
        ({"stop": "\ud800"}, "stop must be"),
        ({"stop": list(map(str, range(300)))}, "up to 256"),
        ({"stop_tokens": [-1]}, "stop_tokens must be"),
        ({"logit_bias": {1: math.inf}}, "logit_bias must be"),
        ({"logit_bias": [1, 2]}, "logit_bias must be"),
        ({"ignore_eos": "no"}, "ignore_eos must be"),
        ({"logprobs": 21}, "from 0 to 20"),
        ({"logprobs": True}, "0 reports"),
        ({"regex": re.compile("a")}, "as a string"),
        ({"stream": True}, "lm.stream"),
    ],
)
def test_invalid_values_name_the_field_and_its_range(fields, message):
    with pytest.raises(ValueError, match=message):
        Sampling(**fields)


@pytest.mark.parametrize("name", FIELDS)
def test_no_field_takes_a_key(name):
    with pytest.raises(ValueError, match=f"{name} must be"):
        Sampling(**{name: jax.random.key(0)})


def test_values_take_one_form():
    given = Sampling(top_k=np.int64(3), top_p=np.float32(0.5), stop="ab", stop_tokens=np.arange(2))
    assert given == Sampling(top_k=3.0, top_p=0.5, stop=["ab", "ab"], stop_tokens=[0, 1])
    assert pickle.loads(pickle.dumps(given)) == given
    assert repr(given) == "Sampling(stop=('ab',), stop_tokens=(0, 1), top_k=3, top_p=0.5)"


@pytest.mark.parametrize(
    ("stated", "fields", "temperature", "top_p"),
    [
        ({}, {}, 0, 1),
        ({}, {"repetition_penalty": 1.2, "top_p": None}, 0, 1),
        ({}, {"top_p": 0.9}, 1, 0.9),
        ({}, {"top_k": 0}, 1, 1),
        ({}, {"seed": 0}, 1, 1),
        ({"do_sample": True}, {}, 1, 1),
        ({"top_p": 0.8}, {}, 0, 0.8),
        ({"temperature": 0.6, "top_p": 0.8}, {"seed": 0}, 0.6, 0.8),
        ({"do_sample": True, "top_p": 0.8}, {"temperature": 0, "top_p": 1}, 0, 1),
    ],
)
def test_defaults(tmp_path, stated, fields, temperature, top_p):
    lengths = {"max_length": 20, "max_new_tokens": 5, "min_length": 3}
    (tmp_path / "generation_config.json").write_text(json.dumps(stated | lengths))
    used = Sampling(**fields).resolved(read_recommended(tmp_path))
    assert (used.temperature, used.top_p) == (temperature, top_p)
    assert (used.max_tokens, used.min_tokens) == (None, 0)


def test_neutral_takes_no_recommendation():
    used = Sampling.neutral(top_k=5).resolved(Sampling(temperature=0.6, repetition_penalty=1.1))
    assert (used.temperature, used.repetition_penalty, used.top_k) == (1, 1, 5)


def test_an_invalid_recommendation_names_its_file(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"repetition_penalty": 0}')
    with pytest.raises(ValueError, match=r"generation_config\.json: repetition_penalty"):
        read_recommended(tmp_path)


def test_neighbouring_seeds_share_no_row():
    seeds = [Sampling(seed=seed).for_row(row).seed for seed in range(40) for row in range(40)]
    assert len(set(seeds)) == len(seeds)
    assert seeds[::40] == list(range(40))
