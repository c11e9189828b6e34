"""One claim while its jobs are planned: what a stage's `for_claim` may ask for."""

from collections.abc import Callable
from functools import cached_property

from circuitaudit.circuits.graph import all_nodes
from circuitaudit.circuits.parts import Circuit
from circuitaudit.digest import digest
from circuitaudit.engine.intervention import CLEAN
from circuitaudit.pipeline.claims import ResolvedClaim, ResolvedReplica, Subject
from circuitaudit.pipeline.dataset import Dataset
from circuitaudit.pipeline.description import describe
from circuitaudit.pipeline.graph import Graph
from circuitaudit.pipeline.inputs import PromptSet
from circuitaudit.pipeline.registry import all_stages
from circuitaudit.pipeline.search_plan import SearchPlan
from circuitaudit.stages.ablate import Ablate
from circuitaudit.stages.ce_estimates import CeEstimates
from circuitaudit.stages.circuit import GivenCircuit
from circuitaudit.stages.confounds import Confounds
from circuitaudit.stages.dictionary_fit import DictionaryFit
from circuitaudit.stages.match import Match
from circuitaudit.stages.measuring import ModelStage
from circuitaudit.stages.nodes import Nodes
from circuitaudit.stages.restore import Restore
from circuitaudit.stages.samples import SampleFiles
from circuitaudit.stages.scorecard import Description, Scorecard
from circuitaudit.stages.stage import Job, Stage
from circuitaudit.stages.verify import Verify
from circuitaudit.study.proposal import Proposal
from circuitaudit.study.study import Study

Datasets = Callable[[Subject, PromptSet], Dataset]
TYPICAL_SIZE = 20  # parts; stands in for a circuit that is yet to be proposed


class ClaimPlan:
    def __init__(
        self, graph: Graph, study: Study, datasets: Datasets, resolved: ResolvedClaim
    ) -> None:
        self.graph = graph
        self.study = study
        self.resolved = resolved
        self.spec = resolved.spec
        self.subject = resolved.subject
        self.methods = resolved.methods
        self.primary = resolved.methods[0]
        self._datasets = datasets
        self._jobs: dict[type[Stage], Job] = {}
        self.main = self.dataset(self.subject.task.main)
        self.circuit = self.circuit_of(self.subject)

    def tables(self) -> dict[str, list[str]]:
        """Plans every job, and gives the files that make up each published table."""
        publishing = [stage for stage in all_stages().values() if stage.publishes]
        wanted: list[type[Stage]] = [CeEstimates] if self.study.only else [Scorecard, *publishing]
        for stage in wanted:
            self.job(stage)
        tables: dict[str, list[str]] = {}
        for stage, job in self._jobs.items():
            for name in stage.publishes:
                tables.setdefault(name, []).append(job.outputs[name])
        return tables

    def job(self, kind: type[Stage]) -> Job:
        """The claim's one job of a stage that has `for_claim`."""
        if kind not in self._jobs:
            stage = kind.for_claim(self)
            if isinstance(stage, ModelStage):
                self._jobs[kind] = self.main.add(stage, self.resolved.name, self.main.shards[0])
            else:
                self._jobs[kind] = self.graph.add(stage, self.resolved.name)
        return self._jobs[kind]

    def dataset(self, prompts: PromptSet, subject: Subject | None = None) -> Dataset:
        """By default on the claim's own model."""
        return self._datasets(subject or self.subject, prompts)

    @cached_property
    def complement(self) -> str:
        """Settled here, so that a replica's circuit is isolated as the claim's is."""
        setting = self.spec.complement or "auto"
        given = self.subject.circuit
        if isinstance(given, Circuit) and given.is_of_modules:
            return given.complement(setting).name
        return setting

    @property
    def size(self) -> int:
        """About how many parts the circuit has, for a job's cost."""
        given = self.subject.circuit
        if isinstance(given, Proposal):
            return given.top or TYPICAL_SIZE
        return len(self.subject.example.parts)

    @property
    def is_of_modules(self) -> bool:
        """Whether the circuit has, or will have, only heads, MLPs or edges."""
        return self.subject.example.is_of_modules

    def description(self) -> Description:
        return describe(self.resolved, self.study.engine)

    def ablate(self, dataset: Dataset, circuit: str, method: str) -> list[str]:
        return dataset.measure(Ablate, circuit, method, complement=self.complement)

    def necessity_and_sufficiency(self, subject: Subject, circuit: str) -> SampleFiles:
        """What I1 and I2 need under the primary method, for the claim and each replica alike."""
        dataset = self.dataset(subject.task.main, subject)
        ablations = self.ablate(dataset, circuit, self.primary)
        draws = dataset.random_baseline(circuit, self.primary, self.spec)
        given = self.subject.circuit
        is_mediator = isinstance(given, Circuit) and given.is_of_directions
        can_restore = is_mediator and subject.task.main.prompts.has_counterfactuals
        restore = dataset.measure(Restore, circuit, CLEAN) if can_restore else []
        return dataset.sample({self.primary: ablations + draws}, subject.task, restore)

    def runs(self, method: str) -> dict[str, list[str]]:
        """The claim's score tables on its own task under one method, by rule."""
        runs = {
            Ablate.rule: self.ablate(self.main, self.circuit, method),
            "random_baseline": self.main.random_baseline(self.circuit, method, self.spec),
            Confounds.rule: self.main.measure(Confounds, self.circuit, method),
        }
        if method == self.primary:
            count = min(self.size, len(all_nodes(self.subject.model.shape)))
            spread = self.main.spread(self.circuit, method)
            runs[Nodes.rule] = self.main.measure(
                Nodes, self.circuit, method, count=count, spread=spread
            )
        return runs

    def restoration(self) -> list[str]:
        """Nothing for a task with no counterfactual to restore the circuit in."""
        if not self.subject.task.main.prompts.has_counterfactuals:
            return []
        return self.main.measure(Restore, self.circuit, CLEAN)

    def dictionary_fit(self) -> str | None:
        """None for a circuit that names no dictionary."""
        dictionaries = self.subject.units.dictionaries()
        if not dictionaries:
            return None
        main = self.main
        stage = DictionaryFit(
            model=main.setup(), prompts=main.prompts, circuit=self.circuit, units=dictionaries
        )
        return main.add(stage, main.label).outputs["fit"]

    def verification(self) -> str | None:
        """None on a library's backend, which is what the check compares with."""
        if self.subject.backend != "incremental":
            return None
        return self.job(Verify).outputs["differences"]

    def circuit_of(self, subject: Subject, detailed: bool = False) -> str:
        """Roles and scores are left out unless asked for, so that editing them reruns little."""
        if isinstance(subject.circuit, Proposal):
            return self.search(subject).proposed(detailed)
        assert subject.circuit is not None
        content = subject.circuit.to_json()
        if not detailed:
            content |= {"roles": {}, "scores": {}}
        stage = GivenCircuit(content_digest=digest(content), content=content)
        return self.graph.add(stage, self.resolved.name).outputs["circuit"]

    def search(self, subject: Subject) -> SearchPlan:
        return SearchPlan(self, subject)

    def replica_circuit(self, replica: ResolvedReplica) -> tuple[str, str | None]:
        """Where a replica's circuit comes from, and its file if it has one."""
        subject = replica.subject
        if subject.circuit is not None:
            origin = "proposed" if isinstance(subject.circuit, Proposal) else "given"
            return origin, self.circuit_of(subject)
        if replica.axis == "checkpoint":
            return "claim", self.circuit
        if not self.is_of_modules:
            return "unmatched", None
        if not subject.task.discovery:
            return "none", None
        discovery = self.dataset(subject.task.discovery, subject)
        stage = Match(
            model=discovery.setup(),
            prompts=discovery.prompts,
            original=self.main.setup(),
            circuit=self.circuit,
            window=self.spec.replicas.match_window,
        )
        return "matched", discovery.add(stage, discovery.label).outputs["circuit"]
