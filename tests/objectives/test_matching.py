"""The matching loss, against transformers' own attention weights and a plain loop."""

import pytest
import torch
import transformers
from published_models import publish
from reference_losses import Case
from toy_runs import metrics, run

from pert_jax.model.dropout import NO_DROPOUT
from pert_jax.model.initialisation import initial_params
from pert_jax.objectives import matching
from pert_jax.training.inference import Runner


def plain_losses(case, folder, layer, every):
    """Yields the loss of each token that is asked."""
    model = transformers.AutoModel.from_pretrained(folder, attn_implementation="eager")
    batch, is_shuffling = case.batch, case.objective.name == "perlm+mlm"
    for row, columns, inputs in case.examples():
        if model.config.model_type != "bert":
            del inputs["token_type_ids"]
        with torch.no_grad():
            output = model(**inputs, output_attentions=True)
        weights, last = output.attentions[layer][0, -1], output.last_hidden_state[0, :, -1]
        shown, original, is_text, is_selected = (
            batch[name][row, columns].tolist()
            for name in ("input_ids", "original_ids", "is_text", "is_selected")
        )
        in_first = [n for n in range(is_text.index(False, 1)) if is_text[n]]
        texts = in_first, [n for n in range(len(shown)) if is_text[n] and n not in in_first]
        for own, other in (texts, texts[::-1]):
            for n in own:
                seen = [m for m in other if weights[n, m] > 0]
                if seen and not (is_shuffling and is_selected[n]) and columns[n] % every == 0:
                    copies = [m for m in seen if shown[m] == original[n]]
                    right = copies or [m for m in range(len(shown)) if not is_text[m]]
                    told = torch.sigmoid(2 * last[n] * (1 if copies else -1))
                    yield -float(weights[n, right].sum().log() + told.log())


@pytest.mark.parametrize(
    ("family", "objective", "layer", "every"),
    [("bert", "perlm+mlm", 0, 1), ("modernbert", "mlm", 1, 1), ("roberta", "mlm", 1, 2)],
)
def test_the_loss_is_that_of_the_exported_models_own_head(
    toy, tmp_path, monkeypatch, family, objective, layer, every
):
    monkeypatch.setattr(matching, "_MOST_ASKED", 64 // every)
    folder = publish(tmp_path / "model", family, "ForMaskedLM", num_hidden_layers=2)
    keys = {"init_from": folder, "data.source": toy.corpus, "data.seq_len": 64}
    keys |= {"objective": objective, "matching.weight": 1, "data.max_unk_rate": 1}
    case = Case("adapt", keys, tmp_path)
    model = case.start.model.structure(case.objective.heads)
    params = initial_params(model, 0, case.start.model.params)
    totals = Runner(model, params, lambda x, y: case.objective.loss(x, y, NO_DROPOUT))(case.batch)
    expected = list(plain_losses(case, folder, layer, every))
    summed, count = totals["matching_loss"]
    assert count == len(expected) > 20 and summed == pytest.approx(sum(expected), rel=1e-3)


def test_it_is_learnt_in_proportion_to_its_weight_and_is_no_part_of_the_logged_loss(toy, tmp_path):
    keys = {"objective": "perlm+mlm", "train__log_every": 1, "train__learning_rate": 0.01}
    for weight in (1e-9, 3):
        run(*toy.train(tmp_path / str(weight), **keys, matching__weight=weight))
    ignored, learnt = metrics(tmp_path / "1e-09"), metrics(tmp_path / "3")
    assert ignored[0]["train/loss"] == learnt[0]["train/loss"]
    assert learnt[-1]["eval/matching_loss"] < 0.7 * ignored[-1]["eval/matching_loss"]
