"""Stand-ins for a model's states, which reach each study through its own recording and analysis."""

import torch

from vlmlens import Activations, at
from vlmlens._model.identity import ModelIdentity
from vlmlens.composition._sampling import seeded, unit_vectors
from vlmlens.tasks import Lab, Treatment
from vlmlens.tasks._scenes import COLORS, SHAPES

D = 64
_WORDS = dict(zip([*COLORS, *SHAPES], unit_vectors(seeded(0), len(COLORS) + len(SHAPES), D), strict=True))


def vector(word):
    return _WORDS[word]


class PlantedStates(Lab):
    """An object's tokens hold `of_object(item)`, and the text's hold `of_text(scene, text)`, in every layer."""

    def __init__(self, model, monkeypatch, study, of_object, of_text=None):
        monkeypatch.setattr(model.processor.image_processor, "size", {"shortest_edge": 32**2, "longest_edge": 160**2})
        super().__init__(model)
        self.scenes, self.of_object, self.of_text = {}, of_object, of_text
        self.rng = seeded(1)
        monkeypatch.setattr(f"{study.__module__}.collect", self.collect)
        monkeypatch.setattr(f"{study.__module__}.WORLDS", 1)

    def prepare(self, scenes, text, prefill=None):
        inputs = super().prepare(scenes, text, prefill)
        self.scenes |= {row.pictures[0].key: scene for row, scene in zip(inputs.rows, scenes, strict=True)}
        return inputs

    def answers(self, inputs, edits=None, **options):
        """It names the object that a prompt leaves out."""
        left_out = (
            [x.name for x in self.scenes[row.pictures[0].key].items if x.name not in row.text] for row in inputs.rows
        )
        return {Treatment.NONE: [names[0] if names else "white" for names in left_out]}

    def _states(self, row):
        scene = self.scenes[row.rows[0].pictures[0].key]
        states = 0.2 * unit_vectors(self.rng, row.shape[1], D)
        if self.of_text:
            states[row.select(~at.image())[0]] += self.of_text(scene, row.rows[0].text)
        for item in scene.items:
            states[row.select(at.box(*item.box))[0]] += self.of_object(item)
        return states

    def collect(self, model, inputs, sites, pool=False):
        if not isinstance(sites, list):
            return self.collect(model, inputs, [sites], pool)[0]
        found = [[] for _ in sites]
        for row in inputs.chunks(1):
            states = self._states(row)
            for rows, site in zip(found, sites, strict=True):
                layers = tuple(site.heads_by_layer(model))
                values = states[site.select(row)[0]].expand(1, len(layers), -1, -1)
                counts = torch.tensor([values.shape[2]])
                rows.append(Activations(values, site.activation, layers, counts, identity=ModelIdentity.of(model)))
        return [Activations.concatenate([x.pooled() if pool else x for x in rows]) for rows in found]
