"""Where a claim's circuits come from: given, matched to another seed, proposed or repaired.

Those that are found read the discovery rows alone.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any

from circuitaudit.circuits.parts import Circuit
from circuitaudit.digest import digest
from circuitaudit.jobs.measuring import Measurement
from circuitaudit.jobs.setup import Units
from circuitaudit.jobs.stage import Job
from circuitaudit.jobs.trials import TrialStage
from circuitaudit.plan.datasets import Datasets, PromptsOnModel
from circuitaudit.plan.resolve.checks import candidates_of, needs_gradients, scored_by
from circuitaudit.plan.resolve.subjects import ResolvedClaim, ResolvedReplica, Subject
from circuitaudit.plan.resolve.tasks import PromptSet
from circuitaudit.stages.discover.choose import Choose
from circuitaudit.stages.discover.match import Match
from circuitaudit.stages.discover.part_scores import PartScores, ScoreFiles
from circuitaudit.stages.discover.propose import Propose
from circuitaudit.stages.discover.repair import Repair
from circuitaudit.stages.discover.rival import Rival
from circuitaudit.stages.discover.search import Search
from circuitaudit.stages.discover.shortlist import Shortlist
from circuitaudit.stages.discover.sweep import Sweep
from circuitaudit.stages.prepare.circuit import GivenCircuit
from circuitaudit.study.claim import STEPS, Proposal

TYPICAL_SIZE = 20  # parts; stands in for a circuit that is yet to be proposed


class ClaimCircuits:
    """Plans the jobs that write them. A circuit is named by its file's path."""

    def __init__(self, claim: ResolvedClaim, datasets: Datasets) -> None:
        self.claim = claim
        self.spec = claim.spec
        self.subject = claim.subject
        self.primary = claim.methods[0]
        self.datasets = datasets
        self.study = datasets.study
        self._directions: dict[int, Job] = {}  # by the `id` of the subject that proposes it

    def of(self, subject: Subject, detailed: bool = False) -> str:
        """Roles and scores are left out unless asked for, so that editing them reruns little."""
        if direction := self.direction(subject):
            return direction.outputs["circuit"]
        if isinstance(subject.circuit, Proposal):
            return self.proposal(subject, subject.circuit)["detailed" if detailed else "circuit"]
        assert subject.circuit is not None
        return self.given(subject.circuit, detailed)

    def given(self, circuit: Circuit, detailed: bool = False) -> str:
        content = circuit.to_json()
        if not detailed:
            content |= {"roles": {}, "scores": {}}
        stage = GivenCircuit(content_digest=digest(content), content=content)
        return self.datasets.jobs.add(stage, self.claim.name).outputs["circuit"]

    def empty(self, subject: Subject) -> str:
        """The file of a circuit with no parts, of the right kind and in the right bases."""
        return self.given(subject.example.with_parts([]))

    def of_replica(self, replica: ResolvedReplica) -> tuple[str, str | None]:
        """Where a replica's circuit comes from, and its file if it has one."""
        subject = replica.subject
        if subject.circuit is not None:
            origin = "proposed" if isinstance(subject.circuit, Proposal) else "given"
            return origin, self.of(subject)
        if replica.axis == "checkpoint":
            return "claim", self.of(self.subject)
        if not self.subject.example.is_of_modules:
            return "unmatched", None
        if not subject.task.discovery:
            return "none", None
        on_discovery = self.on(subject.task.discovery, subject)
        stage = Match(
            model=on_discovery.setup(),
            prompts=on_discovery.prompts,
            original=self.on(self.subject.task.main, self.subject).setup(),
            circuit=self.of(self.subject),
            window=self.spec.replicas.match_window,
        )
        return "matched", on_discovery.add(stage, on_discovery.label).outputs["circuit"]

    def part_scores(self, subject: Subject) -> ScoreFiles:
        proposal = subject.circuit if isinstance(subject.circuit, Proposal) else None
        by = scored_by(subject)
        steps = proposal.steps if proposal else STEPS
        candidates = candidates_of(subject)
        shards = self.on_discovery(subject).measure(
            PartScores,
            self.empty(subject),
            self.primary,
            candidates=candidates,
            by=by,
            steps=steps if by == "eap_ig" else None,
            keeps_correct=subject.task.spec.keep == "correct",
            by_prompt="stability" in self.spec.evidence,
        )
        return ScoreFiles(
            shards=shards,
            candidates=candidates,
            are_necessities=by == "ablation",
            signed=proposal is not None and proposal.is_signed,
        )

    def proposal(self, subject: Subject, proposal: Proposal) -> dict[str, str]:
        """The files of the top parts, or of the fewest that reach a faithfulness."""
        on_discovery = self.on_discovery(subject)
        scores = self.part_scores(subject)
        nothing = self.empty(subject)
        if proposal.faithfulness is not None:
            settings = {"scores": scores, "faithfulness": proposal.faithfulness}
            return self.trials(Search, subject, on_discovery, nothing, settings)
        stage = Propose(
            scores=scores, nothing=nothing, top=proposal.top, threshold=proposal.threshold
        )
        return self.datasets.jobs.add(stage, on_discovery.label).outputs

    def direction(self, subject: Subject) -> Job | None:
        """The job that gives a subject's proposed direction. A checkpoint has the claim's."""
        finder = self.subject if subject.circuit is None else subject
        proposal = finder.circuit
        if not (isinstance(proposal, Proposal) and proposal.is_of_a_direction):
            return None
        if id(finder) not in self._directions:
            self._directions[id(finder)] = self.best_of_a_sweep(finder, proposal)
        return self._directions[id(finder)]

    def best_of_a_sweep(self, subject: Subject, proposal: Proposal) -> Job:
        shape = subject.model.shape
        on_discovery = self.datasets.of(*self.searching(subject))
        nothing = self.empty(subject)
        settings = {
            "by": proposal.scored_by,
            "rank": proposal.rank,
            "layers": proposal.searched_layers(shape.layers),
            "everywhere": proposal.everywhere,
            "other_set": on_discovery.other_set,
            "seed": self.study.seed,
        }
        swept = self.trials(Sweep, subject, on_discovery, nothing, settings)
        candidates = swept["candidates"]
        judged = None
        if subject.task.main.prompts.generation:
            runs = on_discovery.measure(Shortlist, nothing, self.primary, candidates=candidates)
            judged = on_discovery.sample({self.primary: runs}, subject.task)
        stage = Choose(sweep=swept["sweep"], candidates=candidates, judged=judged, shape=shape)
        return self.datasets.jobs.add(stage, on_discovery.label)

    def repaired(self) -> str:
        settings = {
            "shape": self.subject.model.shape,
            "threshold": self.study.thresholds.sufficiency,
            "size": self.size,
        }
        on_discovery = self.on_discovery(self.subject, with_gradients=True)
        claimed = self.of(self.subject)
        return self.trials(Repair, self.subject, on_discovery, claimed, settings)["circuit"]

    def rival(self) -> str:
        stage = Rival(scores=self.part_scores(self.subject), claimed=self.of(self.subject))
        return self.datasets.jobs.add(stage, self.claim.name).outputs["circuit"]

    def trials(
        self,
        kind: type[TrialStage],
        subject: Subject,
        on: PromptsOnModel,
        circuit: str,
        settings: dict[str, Any],
    ) -> dict[str, str]:
        """A job that measures one circuit after another, starting from `circuit`."""
        stage = kind(
            model=on.setup(),
            prompts=on.prompts,
            shards=on.on_each_shard(Measurement, circuit, self.primary),
            keeps_correct=subject.task.spec.keep == "correct",
            complement=self.complement,
            **settings,
        )
        return on.add(stage, on.label).outputs

    def on(self, prompts: PromptSet, subject: Subject) -> PromptsOnModel:
        return self.datasets.of(replace(subject, units=self.units_of(subject)), prompts)

    def units_of(self, subject: Subject) -> Units:
        """With its proposed direction, if it has one."""
        if direction := self.direction(subject):
            return Units(searched=subject.units.searched, found=direction.outputs["circuit"])
        return subject.units

    def on_discovery(self, subject: Subject, with_gradients: bool = False) -> PromptsOnModel:
        searcher, rows = self.searching(subject, with_gradients)
        return self.datasets.of(replace(searcher, units=self.units_of(subject)), rows)

    def searching(
        self, subject: Subject, with_gradients: bool = False
    ) -> tuple[Subject, PromptSet]:
        """Only the project's own forward pass gives gradients, whatever runs the audit."""
        rows = subject.task.searched.discovery
        assert rows is not None
        if with_gradients or needs_gradients(subject):
            subject = replace(subject, backend="incremental")
        return subject, rows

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
        if isinstance(given, Proposal) and not given.is_of_a_direction:
            return given.top or TYPICAL_SIZE
        return len(self.subject.example.parts)
