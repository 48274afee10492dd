"""A stand-in for a model, with a known binding circuit, on which the studies' real edits act.

Head (1, 0) holds the described object's position ID at its words, (2, 1) the target's at the last token, and
(3, 2) asks for it in its query; the keys of layer 3 hold each object's. The answer is read from the edited IDs.
"""

import sys

import torch

from vlmlens import Activations, Sweep, at
from vlmlens.binding import Circuit, Lab, Scene
from vlmlens.model.identity import ModelIdentity

RETRIEVAL, SELECTION, FEATURE = (1, 0), (2, 1), (3, 2)


def code(item, scene):
    """A position ID: the object's place relative to the others, whatever their place in the picture."""
    offset = torch.tensor(item.centre) - torch.tensor([x.centre for x in scene.items]).mean(0)
    return torch.cat([offset / 100, torch.zeros(14)])


class Planted(Lab):
    def __init__(self, model, monkeypatch):
        super().__init__(model)
        self.scenes = {}
        for name, module in list(sys.modules.items()):
            if name.startswith(("vlmlens.binding", "vlmlens.tasks")):
                for function in ("collect", "generate_grid", "edit_grid"):
                    if hasattr(module, function):
                        monkeypatch.setattr(module, function, getattr(self, function))

    def circuit(self):
        scores = {name: torch.zeros(1, 4, 4) for name in ("id_retrieval", "id_selection", "feature_retrieval")}
        for own, head in zip(scores.values(), (RETRIEVAL, SELECTION, FEATURE), strict=True):
            own[0][head] = 1
        identity = vars(ModelIdentity.of(self.model))
        return Circuit("circuit", "", "", "", identity, {}, {}, {}, [], {}, {}, [], scores)

    def prepare(self, scenes, text, prefill=None):
        inputs = super().prepare(scenes, text, prefill)
        self.scenes |= {row.pictures[0].key: scene for row, scene in zip(inputs.rows, scenes, strict=True)}
        return inputs

    def _scene(self, inputs):
        return self.scenes[inputs.rows[0].pictures[0].key]

    def _target(self, inputs):
        """The object that the unedited stand-in goes for. It always takes the reference for a relation's answer."""
        scene, text = self._scene(inputs), inputs.rows[0].text
        if "directly" in text:
            return next(item for item in scene.items if item.name in text)
        if "color of the" in text:
            return next(item for item in scene.items if f"the {item.shape}" in text)
        left = [item for item in scene.items if item.name not in text]
        if len({item.color for item in scene.items}) < len(scene.items):
            return scene.items[0]  # shared features leave it stuck on the first cell
        return left[0]

    def _state(self, inputs):
        scene, length = self._scene(inputs), inputs.shape[1]
        state = {name: torch.zeros(4, 1, length, 2 if name == "k" else 4, 16) for name in "zqk"}
        state["resid_pre"] = torch.ones(4, 1, length, 64)
        if scene.items and "Enumerate" not in inputs.rows[0].text:
            target = self._target(inputs)
            state["z"][2, 0, -1, 1] = state["q"][3, 0, -1, 2] = state["resid_pre"][1, 0, -1, :16] = code(target, scene)
            state["resid_pre"][3, 0, -1] = torch.eye(64)[sum(map(ord, target.color)) % 61] * 9
            for item in scene.items:
                state["k"][3, 0, inputs.select(at.box(*item.box))[0], 0] = code(item, scene)
                if item.name in inputs.rows[0].text:
                    words = at.text(item.name) | at.text(item.name)[-1].shift(1)
                    state["z"][1, 0, inputs.select(words)[0], 0] = code(item, scene)
                    state["resid_pre"][2, 0, inputs.select(words)[0], :16] = code(item, scene)
        state["z"][:, 0, :, :, -1] = 1  # what ablation removes
        return state

    def collect(self, model, inputs, sites, pool=False):
        if not isinstance(sites, list):
            return self.collect(model, inputs, [sites], pool)[0]
        found, identity = [[] for _ in sites], ModelIdentity.of(model)
        for row in inputs.chunks(1):
            state = self._state(row)
            for own, site in zip(found, sites, strict=True):
                values = state[site.activation][:, 0, site.select(row)[0]][None]
                own.append(
                    Activations(values, site.activation, (0, 1, 2, 3), torch.tensor([values.shape[2]]), identity)
                )
        return [Activations.concatenate([x.pooled() if pool else x for x in own]) for own in found]

    def _says(self, inputs, edit):
        scene, clean, state = self._scene(inputs), self._state(inputs), self._state(inputs)
        for change in edit.fetched(self.model).compile(self.model, inputs):
            name, hook = change.hook_name, change.apply
            activation, layer = name[-1], int(name.split(".")[1])
            state[activation][layer] = hook(state[activation][layer], slice(None))
        if "Enumerate" in inputs.rows[0].text:
            return f"Answer: {len(scene.items) * bool(state['z'][1, 0, -1, 0].any())}"
        if not scene.items:
            return " white page"
        retrieved = (state["z"] - clean["z"])[1, 0, :-1, 0].sum(0) / 3
        wanted = state["z"][2, 0, -1, 1] + (state["q"] - clean["q"])[3, 0, -1, 2] - retrieved
        keys = torch.stack([state["k"][3, 0, inputs.select(at.box(*item.box))[0], 0].mean(0) for item in scene.items])
        return " " + scene.items[int((keys @ wanted).argmax())].name

    def generate_grid(self, model, inputs, edits, **options):
        return {label: [self._says(row, edit) for row in inputs.chunks(1)] for label, edit in edits.items()}

    def edit_grid(self, model, inputs, edits, *, metric, axes):
        texts = self.generate_grid(model, inputs, edits)
        steered = torch.tensor(
            [[text.strip() in row.text for text, row in zip(own, inputs.rows, strict=True)] for own in texts.values()]
        )
        shape = [len(set(labels)) for labels in zip(*edits, strict=True)]
        order = sorted(
            range(len(edits)),
            key=lambda n: [
                list(dict.fromkeys(axis)).index(x)
                for axis, x in zip(zip(*edits, strict=True), list(edits)[n], strict=True)
            ],
        )
        return Sweep(2.0 * steered[order].T.reshape(-1, *shape), {}, -torch.ones(len(inputs)), "")


class PlantedListing(Planted):
    """Lists a photograph's objects by a counter in the selection head; some photographs defeat it."""

    def _state(self, inputs):
        state = {"z": torch.zeros(4, 1, inputs.shape[1], 4, 16)}
        state["z"][2, 0, -1, 1, int("2. a" in inputs.rows[0].text)] = 1
        return state

    def _says(self, inputs, edit):
        scene, z = self._scene(inputs), self._state(inputs)["z"]
        for change in edit.fetched(self.model).compile(self.model, inputs):
            layer = int(change.hook_name.split(".")[1])
            z[layer] = change.apply(z[layer], slice(None))
        if isinstance(scene, Scene) or scene.path.stem == "0":
            return "."
        first = z[2, 0, -1, 1, 0] > 0.9 and z[2, 0, -1, 1, 1] < 0.1
        return " black cat sitting on a mat" if first or scene.path.stem == "1" else " dog, 3."
