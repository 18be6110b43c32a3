"""Tiny real programs for `take_over`: text under `Trainer`, and images under Lightning."""

import jax
import lightning
import numpy as np
import torch
import transformers

from parity_tests.helpers.recipes import reset_accelerate

SIZES = {"vocab_size": 48, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "pad_token_id": 0, "initializer_range": 0.2}


def text_model(name, dropout=0.0):
    torch.manual_seed(0)
    if name == "llama":
        config = transformers.LlamaConfig(
            **SIZES, num_key_value_heads=1, tie_word_embeddings=True, attention_dropout=dropout
        )
        return transformers.LlamaForCausalLM(config)
    config = transformers.BertConfig(
        **SIZES, hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout
    )
    return transformers.BertForSequenceClassification(config)


def text_rows(name, lengths):
    rng, rows = np.random.default_rng(0), []
    for length in lengths:
        tokens = rng.integers(1, SIZES["vocab_size"], length).tolist()
        rows.append({"input_ids": tokens, "labels": tokens if name == "llama" else tokens[0] % 2})
    return rows


def collate(rows):
    def padded(key, fill):
        sequences = [torch.tensor(row[key]) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(sequences, True, fill)

    batch = {"input_ids": padded("input_ids", 0)}
    batch["attention_mask"] = (batch["input_ids"] != 0).long()
    if isinstance(rows[0]["labels"], int):
        return batch | {"labels": torch.tensor([row["labels"] for row in rows])}
    return batch | {"labels": padded("labels", -100)}


def text_trainer(name, folder, model=None, rows=None, callbacks=(), kind=None, **arguments):
    """26 shuffled rows of unequal length make 7 batches and 4 updates in each of 3 epochs."""
    reset_accelerate()
    arguments = {
        "num_train_epochs": 3,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-4,  # or the rounding error of a gradient that is 0 decides its step
        "weight_decay": 0.1,
        "warmup_steps": 2,
        "save_steps": 2,
        "use_cpu": True,
        "disable_tqdm": True,
    } | arguments
    trainer = (kind or transformers.Trainer)(
        model or text_model(name),
        transformers.TrainingArguments(folder, **arguments),
        collate,
        rows or text_rows(name, [5 + number % 4 for number in range(26)]),
        callbacks=list(callbacks),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def conv_net():
    torch.manual_seed(0)
    nn = torch.nn
    layers = nn.Conv2d(1, 3, 3, bias=False), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(12, 3))


def images(shuffle=True):
    """22 rows: five batches of 4 and one of 2."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(22, 1, 4, 4, generator=generator)
    rows = torch.utils.data.TensorDataset(x, torch.randint(3, (22,), generator=generator))
    return torch.utils.data.DataLoader(rows, 4, shuffle, generator=torch.Generator().manual_seed(1))


def image_loss(module, batch):
    return torch.nn.functional.cross_entropy(module(batch[0]), batch[1])


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = conv_net()

    def training_step(self, batch, batch_idx):
        loss = image_loss(self.net, batch)
        self.log("largest", batch[0].max())
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02, eps=1e-4)
        total = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total + 1)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def trained(run, state=None, until=None):
    state, step = run.state if state is None else state, jax.jit(run.step)
    for batch in run.batches(state):
        if until is not None and state.step == until:
            break
        state, _ = step(state, batch)
    return state


def distance(expected, found, start):
    """As a share of the distance that the weights travelled."""

    def norm(first, second):
        return np.sqrt(
            sum(np.sum((np.asarray(first[k]) - np.asarray(second[k])) ** 2) for k in found)
        )

    return norm(expected, found) / norm(expected, start)
