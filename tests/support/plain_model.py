"""An OpenNMT-py checkpoint's model with nothing of ours in its pass, one sentence at a time."""

import torch
from onmt.utils.parse import ArgumentParser

from onmt_gradlog.opennmt.installed import GENERATION


class Plain:
    def __init__(self, project, step=3):
        saved = project.checkpoint(step=step)
        self.opt, self.weights = (
            ArgumentParser.ckpt_model_opts(saved["opt"]),
            project.weights(step=step),
        )
        self.vocabs = GENERATION.checkpoint_vocabularies(saved)
        self.model = GENERATION.empty_model(self.opt, self.vocabs).eval()
        self.criterion = GENERATION.training_loss(self.opt, self.model, self.vocabs)

    def forward(self, source, target):
        # Loaded each time, since a CNN's averages drift with every pass.
        torch.nn.Module.load_state_dict(self.model, self.weights)
        example = {"src": source.split(), "tgt": target.split()}
        batch = GENERATION.make_batch(
            [example], self.vocabs, self.opt.copy_attn, torch.device("cpu")
        )
        return batch, self.model(*GENERATION.model_inputs(batch))

    def log_probs(self, source, target):
        batch, (output, _) = self.forward(source, target)
        scores = self.model.generator(GENERATION.batch_first(output)[0]).log_softmax(dim=-1)
        gold = GENERATION.batch_first(GENERATION.model_inputs(batch)[1])[0, -len(scores) :]
        return scores.gather(1, gold)[:, 0]

    def loss_and_gradient(self, source, target):
        batch, outputs = self.forward(source, target)
        loss = self.criterion(batch, *outputs)[0]
        parts = torch.autograd.grad(loss, list(self.model.parameters()), materialize_grads=True)
        return loss.item(), torch.cat([part.flatten() for part in parts]).double()
