"""The jobs of one claim, from its prompts to its scorecard."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from circuitaudit.circuits.graph import all_nodes
from circuitaudit.circuits.parts import Circuit
from circuitaudit.digest import digest
from circuitaudit.job import Job
from circuitaudit.methods import CORPUS_METHODS, reads_counterfactuals
from circuitaudit.pipeline.claims import ResolvedClaim, ResolvedReplica, Subject
from circuitaudit.pipeline.dataset import Dataset
from circuitaudit.pipeline.description import scorecard_settings
from circuitaudit.pipeline.draws import DrawRanges
from circuitaudit.pipeline.graph import Graph
from circuitaudit.pipeline.inputs import PromptSet, ResolvedTask
from circuitaudit.study.circuit import Proposal
from circuitaudit.study.study import Study

Datasets = Callable[[Subject, PromptSet], Dataset]
Runs = dict[str, list[str]]  # score tables by method
VERIFY_TOKENS = 256


class ClaimJobs:
    def __init__(
        self,
        graph: Graph,
        study: Study,
        datasets: Datasets,
        ranges: DrawRanges,
        claim: ResolvedClaim,
    ) -> None:
        self.graph, self.study, self.datasets, self.ranges = graph, study, datasets, ranges
        self.claim, self.spec, self.subject = claim, claim.spec, claim.subject
        self.methods, self.primary = claim.methods, claim.methods[0]
        self.main = datasets(self.subject, self.subject.task.main)
        self.circuit = self._circuit(self.subject)
        self.statistics = {"seed": study.seed, "bootstrap": study.bootstrap}
        given = self.subject.circuit
        # Settled here, so that a replica's circuit is isolated as the claim's is.
        self.complement = self.spec.complement or "auto"
        if isinstance(given, Circuit):
            self.complement = given.complement(self.complement)
        self.parts = len(given.parts) if isinstance(given, Circuit) else 20  # for resources alone

    def tables(self) -> dict[str, list[str]]:
        """The files that make up each of the claim's published tables."""
        if self.study.only:
            return {name: [path] for name, path in self._ce_estimates({}).outputs.items()}
        own = {method: self._ablations(self.main, self.circuit, method) for method in self.methods}
        for method in self.methods:
            own[method]["confounds"] = self.main.measure("confounds", self.circuit, method, 1)
        nodes = min(self.parts, len(all_nodes(self.subject.model.shape)))
        own[self.primary]["nodes"] = self.main.measure(
            "nodes", self.circuit, self.primary, nodes / 2
        )
        restore = self.main.measure("restore", self.circuit, None, 1)
        checked = own[self.primary] | {"baseline": self.main.baseline, "restore": restore}

        estimates = self._estimates({method: _joined(own[method]) for method in own}, restore)
        replication = self._replication(own[self.primary])
        cross_entropy = self._ce_estimates(checked)
        scorecard = self._scorecard(estimates, replication, cross_entropy.inputs["verify"])
        parts = (estimates, replication, cross_entropy)
        tables = {name: [path] for job in (*parts, scorecard) for name, path in job.outputs.items()}
        return tables | {"estimates": [job.outputs["estimates"] for job in parts]}

    def _table_job(self, rule: str, inputs: dict[str, Any], settings: dict[str, Any]) -> Job:
        return self.graph.add(
            rule, self.claim.name, inputs, settings, {"models": self.main.described}
        )

    def _circuit(self, subject: Subject, scored: bool = False) -> str:
        """Roles and scores are left out unless asked for, so that editing them reruns little."""
        if isinstance(proposal := subject.circuit, Proposal):
            assert subject.task.discovery is not None
            discovery = self.datasets(subject, subject.task.discovery)
            nodes = [
                node for node in all_nodes(subject.model.shape) if proposal.mlps or not node.is_mlp
            ]
            candidates = self._circuit(replace(subject, circuit=Circuit.of(nodes)))
            effects = discovery.measure("nodes", candidates, self.primary, len(nodes) / 2)
            inputs = {"baseline": discovery.baseline, "nodes": effects}
            job = self.graph.add("propose", discovery.label, inputs, proposal.model_dump())
        else:
            assert isinstance(subject.circuit, Circuit)
            content: dict[str, Any] = subject.circuit.to_json() | (
                {} if scored else {"roles": {}, "scores": {}}
            )
            settings, local = {"content": digest(content)}, {"circuit": content}
            job = self.graph.add("circuit", self.claim.name, {}, settings, local)
        return job.outputs["circuit"]

    def _ablations(self, dataset: Dataset, circuit: str, method: str) -> dict[str, list[str]]:
        """What I1 and I2 need, for the claim and for each replica alike."""
        spec = self.spec
        return {
            "ablate": dataset.measure("ablate", circuit, method, 3, complement=self.complement),
            "random": dataset.random_baseline(
                circuit, method, spec.random_circuits, spec.random_match, self.ranges
            ),
        }

    def _estimates(self, runs: Runs, restore: list[str]) -> Job:
        claim, spec = self.claim, self.spec
        detailed = self.circuit
        if set(spec.evidence) - {"per_prompt"}:
            detailed = self._circuit(self.subject, scored=True)
        inputs = {
            "circuit": detailed,
            "task": _sample(self.main, runs),
            "restore": restore,
            "controls": {task.name: self._control(task) for _, task in claim.controls},
            "contrasts": {task.name: self._contrast(task) for task in claim.contrasts},
            "counterfactuals": self._counterfactuals(),
            "evidence": {test: self._evidence(test, detailed) for test in sorted(spec.evidence)},
        }
        settings = self.statistics | {
            "methods": self.methods,
            "draws": spec.random_circuits,
            "match": spec.random_match,
            "shape": asdict(self.subject.model.shape),
        }
        return self._table_job("estimates", inputs, settings)

    def _control(self, task: ResolvedTask) -> dict[str, Any]:
        control, everywhere = (
            self.datasets(self.subject, task.main),
            self.claim.lacks_positions(task),
        )

        def knock_out(dataset: Dataset, method: str) -> list[str]:
            settings: dict[str, Any] = {"complement": self.complement}
            if dataset is self.main and not everywhere:  # the claim's own runs serve
                return dataset.measure("ablate", self.circuit, method, 3, **settings)
            settings["everywhere"] = everywhere
            return dataset.measure("specificity", self.circuit, method, 2, **settings)

        runs, task_runs = (
            {m: knock_out(each, m) for m in self.methods} for each in (control, self.main)
        )
        return _sample(control, runs) | {"task_runs": task_runs}

    def _contrast(self, task: ResolvedTask) -> dict[str, Any]:
        other, everywhere = self.datasets(self.subject, task.main), self.claim.lacks_positions(task)
        scores = other.measure("contrast", self.circuit, self.primary, 2, everywhere=everywhere)
        return _sample(other, {self.primary: scores})

    def _counterfactuals(self) -> dict[str, Any]:
        samples, task = {}, self.subject.task
        for name, prompts in task.test.items() if len(task.test) > 1 else []:
            dataset = self.datasets(self.subject, prompts)
            runs = {
                method: dataset.measure(
                    "ablate", self.circuit, method, 3, complement=self.complement
                )
                for method in filter(reads_counterfactuals, self.methods)
            }
            samples[name] = _sample(dataset, runs)
        return samples

    def _evidence(self, test: str, detailed: str) -> list[str]:
        spec = self.spec
        runs = {"per_prompt": 2, "completeness": 50, "size_curve": 11}.get(test, 2 * self.parts)
        return self.main.measure(
            "evidence",
            self.circuit if test == "per_prompt" else detailed,
            self.primary,
            runs + (300 if test == "hypothesis_tests" else 0),
            test=test,
            seed=self.study.seed,
            complement=self.complement,
            match=spec.random_match,
            rank=spec.circuit.rank,
        )

    def _ce_estimates(self, checked: dict[str, list[str]]) -> Job:
        datasets = {"all": self.main} | {
            f"corpus:{corpus.label}": self.datasets(self.subject, corpus)
            for corpus in self.claim.corpora
        }
        tokens = {
            scope: {
                method: dataset.measure("cross_entropy", self.circuit, method, 2)
                for method in (self.methods if scope == "all" else CORPUS_METHODS)
            }
            for scope, dataset in datasets.items()
        }
        scopes = {s: {"prompts": d.prompts, "tokens": tokens[s]} for s, d in datasets.items()}
        verify = self._verify(checked | {"cross_entropy": tokens["all"][self.primary]})
        settings = self.statistics | {"methods": self.methods}
        return self._table_job("ce_estimates", {"scopes": scopes, "verify": verify}, settings)

    def _verify(self, tables: dict[str, list[str]]) -> str | None:
        if self.subject.backend != "incremental":
            return None
        inputs = {
            "circuit": self.circuit,
            "means": self.main.means(self.primary),
            "tables": {name: shards[0] for name, shards in tables.items() if shards},
        }
        settings = {
            "backend": "nnsight",
            "dtype": "float32",
            "checked": self.study.engine.dtype,
            "method": self.primary,
            "rows": self.main.shards[0][:2],
            "complement": self.complement,
            "seed": self.study.seed,
            "match": self.spec.random_match,
            "draws": [0, 1],
        }
        job = self.main.model_job("verify", self.claim.name, inputs, settings, (VERIFY_TOKENS, 10))
        return job.outputs["differences"]

    def _replication(self, runs: dict[str, list[str]]) -> Job:
        own = _sample(self.main, {self.primary: runs["ablate"] + runs["random"]})
        listed: list[dict[str, Any]] = []
        samples: list[dict[str, Any] | None] = []
        for replica in self.claim.replicas:
            if not any(earlier["axis"] == replica.axis for earlier in listed):
                context = _context(replica.axis, self.subject.model.label, "claim", self.subject)
                listed.append(context | {"is_own": True})
                samples.append(own | {"circuit": self.circuit})
            origin, sample = self._replica(replica)
            listed.append(_context(replica.axis, replica.spec.name, origin, replica.subject))
            samples.append(sample)
        settings = {"method": self.primary, "draws": self.spec.random_circuits, "replicas": listed}
        inputs = {"task": own, "replicas": samples}
        return self._table_job("replication", inputs, self.statistics | settings)

    def _replica(self, replica: ResolvedReplica) -> tuple[str, dict[str, Any] | None]:
        """Where its circuit comes from, and its measurements."""
        subject = replica.subject
        if subject.circuit is not None:
            origin = "proposed" if isinstance(subject.circuit, Proposal) else "given"
            circuit = self._circuit(subject)
        elif replica.axis == "checkpoint":
            origin, circuit = "claim", self.circuit
        elif subject.task.discovery:
            origin, circuit = "matched", self._match(self.datasets(subject, subject.task.discovery))
        else:
            return "none", None
        dataset = self.datasets(subject, subject.task.main)
        runs = {self.primary: _joined(self._ablations(dataset, circuit, self.primary))}
        return origin, _sample(dataset, runs) | {"circuit": circuit}

    def _match(self, discovery: Dataset) -> str:
        inputs = {"circuit": self.circuit, "original": self.main.source}
        settings = {
            "original": self.subject.model.identity,
            "window": self.spec.replicas.match_window,
        }
        work = sum(shard[2] for shard in discovery.shards), 2
        local = {"original": self.main.folder}
        job = discovery.model_job("match", discovery.label, inputs, settings, work, local)
        return job.outputs["circuit"]

    def _scorecard(self, estimates: Job, replication: Job, verify: str | None) -> Job:
        inputs = {
            "estimates": [estimates.outputs["estimates"], replication.outputs["estimates"]],
            "contexts": replication.outputs["contexts"],
            "circuit": self.circuit,
            "prompts": self.main.prompts,
            "verify": verify,
        }
        return self._table_job("scorecard", inputs, scorecard_settings(self.claim, self.study))


def _sample(dataset: Dataset, runs: Runs) -> dict[str, Any]:
    """The inputs of `analysis.sample.Sample`."""
    return {"prompts": dataset.prompts, "baseline": dataset.baseline, "runs": runs}


def _joined(tables: dict[str, list[str]]) -> list[str]:
    return [path for paths in tables.values() for path in paths]


def _context(axis: str, name: str | None, origin: str, subject: Subject) -> dict[str, Any]:
    step = subject.model.spec.step
    return {"axis": axis, "name": name, "origin": origin, "step": step, "is_own": False}
