"""What an audit is: these tables, from these measurements, on these prompts and models.

It reads from the published tables down, and `circuits.py` goes on to the circuits. Asking for a job
plans all that the job needs, and two that ask for the same job share it.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from circuitaudit.analysis.estimates import NO_METHOD
from circuitaudit.circuits.graph import all_nodes
from circuitaudit.circuits.parts import Circuit
from circuitaudit.engine.intervention import CLEAN
from circuitaudit.jobs.files import SampleFiles
from circuitaudit.jobs.setup import Units
from circuitaudit.jobs.stage import Job, Stage
from circuitaudit.methods import CORPUS_METHODS, OPTIMAL, reads_counterfactuals
from circuitaudit.plan.circuits import ClaimCircuits
from circuitaudit.plan.datasets import Datasets, PromptsOnModel, draw_ranges
from circuitaudit.plan.remarks import describe
from circuitaudit.plan.resolve.steering import steering_site
from circuitaudit.plan.resolve.subjects import ResolvedClaim, ResolvedReplica, Subject
from circuitaudit.plan.resolve.tasks import PromptSet, ResolvedTask
from circuitaudit.stages.check.dictionary_fit import DictionaryFit
from circuitaudit.stages.check.embeddings import Embeddings
from circuitaudit.stages.discover.fit import FITTED_RUNS
from circuitaudit.stages.measure.ablate import Ablate
from circuitaudit.stages.measure.alternative import Alternative
from circuitaudit.stages.measure.best_dose import BestDose
from circuitaudit.stages.measure.confounds import Confounds
from circuitaudit.stages.measure.contrast import Contrast
from circuitaudit.stages.measure.cross_entropy import TokenLosses
from circuitaudit.stages.measure.evidence import FurtherEvidence
from circuitaudit.stages.measure.graded import Graded
from circuitaudit.stages.measure.map import Map
from circuitaudit.stages.measure.nodes import Nodes
from circuitaudit.stages.measure.random_steer import RandomSteer
from circuitaudit.stages.measure.restore import Restore
from circuitaudit.stages.measure.shifts import Drawn
from circuitaudit.stages.measure.specificity import Specificity
from circuitaudit.stages.measure.steer import Steer
from circuitaudit.stages.tables.ce_estimates import CeEstimates, TokenFiles
from circuitaudit.stages.tables.discovered import AlternativeFiles, Discovered
from circuitaudit.stages.tables.estimates import ClaimEstimates, ControlFiles
from circuitaudit.stages.tables.replication import ReplicaFiles, Replication
from circuitaudit.stages.tables.scorecard import Scorecard
from circuitaudit.study.claim import SEARCHING_EVIDENCE


class ClaimAudit:
    """Plans one claim's jobs. A file is named by its path, which holds its job's key."""

    def __init__(self, claim: ResolvedClaim, datasets: Datasets) -> None:
        self.claim = claim
        self.spec = claim.spec
        self.subject = claim.subject
        self.primary = claim.methods[0]
        self.datasets = datasets
        self.study = datasets.study
        self.circuits = ClaimCircuits(claim, datasets)
        self.complement = self.circuits.complement
        self.on_task = self.on(self.subject.task.main)
        self.circuit = self.circuits.of(self.subject)

    # The tables.

    def published_jobs(self) -> list[Job]:
        """Each writes the claim's rows of the tables that its stage `publishes`."""
        if self.study.only:
            return [self.cross_entropy()]
        estimates = self.estimates()
        replication = self.replication()
        estimating = [estimates, replication, *self.discovered()]
        return [*estimating, self.scorecard(estimating, replication), self.cross_entropy()]

    def scorecard(self, estimating: Sequence[Job], replication: Job) -> Job:
        stage = Scorecard(
            estimates=[job.outputs["estimates"] for job in estimating],
            contexts=replication.outputs["contexts"],
            circuit=self.circuit,
            prompts=self.on_task.prompts,
            verify=self.verification,
            methods=self.claim.methods,
            thresholds=self.study.thresholds,
            complement=self.complement,
            shape=self.subject.model.shape,
            description=describe(self.claim, self.study.engine),
        )
        return self.add(stage)

    def estimates(self) -> Job:
        """On the claim's own model: its task, its controls and contrasts, and further evidence."""
        claim, task = self.claim, self.subject.task
        tests = self.further_tests
        detailed = self.circuits.of(self.subject, detailed=bool(set(tests) - {"per_prompt"}))
        runs = {
            method: [path for shards in self.runs(method) for path in shards]
            for method in claim.methods
        }
        if self.spec.steer:
            runs[NO_METHOD] = self.doses(self.on_task) + self.random_doses()
        sample = self.on_task.sample(runs, task, self.restoration())
        evidence = {test: self.further_evidence(test, detailed) for test in tests}
        stage = ClaimEstimates(
            circuit=detailed,
            task=sample,
            replies=self.on_task.replies(sample, {self.primary: evidence.get("per_prompt", [])}),
            controls={control.name: self.control(control) for _, control in claim.controls},
            contrasts={contrast.name: self.contrast(contrast) for contrast in claim.contrasts},
            counterfactuals=self.counterfactuals(),
            evidence=evidence,
            spread={
                method: self.on_task.spread(self.circuit, method)
                for method in claim.methods
                if self.spec.random_circuits or method == self.primary
            },
            fit=self.dictionary_fit(),
            neuronpedia=claim.neuronpedia,
            breakdown=task.breakdown,
            methods=claim.methods,
            draws=self.spec.random_circuits,
            match=self.spec.random_match,
            shape=self.subject.model.shape,
            specificity_threshold=self.study.thresholds.specificity,
            seed=self.study.seed,
            bootstrap=self.study.bootstrap,
        )
        return self.add(stage)

    def replication(self) -> Job:
        """In each template, seed and checkpoint. The claim's own model leads each axis."""
        task = self.necessity_and_sufficiency(self.subject, self.circuit)
        replicas: list[ReplicaFiles] = []
        for replica in self.claim.replicas:
            if not any(earlier.axis == replica.axis for earlier in replicas):
                replicas.append(self.own_model_as_replica(replica.axis, task))
            replicas.append(self.replica(replica))
        stage = Replication(
            task=task,
            replicas=replicas,
            cosines=self.embedding_cosines(),
            method=self.primary,
            draws=self.spec.random_circuits,
            seed=self.study.seed,
            bootstrap=self.study.bootstrap,
        )
        return self.add(stage)

    def discovered(self) -> list[Job]:
        """No job for a claim that does nothing on the discovery rows."""
        evidence = self.spec.evidence
        is_proposed = self.spec.circuit.propose is not None
        direction = self.circuits.direction(self.subject)
        has_scores = (is_proposed and not direction) or bool({"rivals", "stability"} & {*evidence})
        alternatives = self.alternatives()
        fit_losses = self.fit_losses()
        if not (is_proposed or has_scores or alternatives or fit_losses or "map" in evidence):
            return []
        resampled = self.circuits.on_discovery(self.subject) if "stability" in evidence else None
        searched = self.subject.task.searched.encoded.discovery_digests
        found_on = self.subject.found_on.after_search(searched)
        stage = Discovered(
            circuit=self.circuits.of(self.subject, detailed=is_proposed),
            is_proposed=is_proposed,
            found_on=found_on,
            scores=self.circuits.part_scores(self.subject) if has_scores else None,
            sweep=direction.outputs["sweep"] if direction else None,
            alternatives=alternatives,
            resampled_prompts=resampled.prompts if resampled else None,
            fit_losses=fit_losses,
            map=self.map() if "map" in evidence else None,
            method=self.primary,
            shape=self.subject.model.shape,
            seed=self.study.seed,
            bootstrap=self.study.bootstrap,
        )
        return [self.add(stage)]

    def cross_entropy(self) -> Job:
        stage = CeEstimates(
            task=self.token_losses(self.on_task, self.claim.methods, self.subject.task),
            corpora={
                corpus.label: self.token_losses(self.on(corpus), CORPUS_METHODS, None)
                for corpus in self.claim.corpora
            },
            checks=list(filter(None, [self.verification, self.dictionary_fit()])),
            methods=self.claim.methods,
            seed=self.study.seed,
            bootstrap=self.study.bootstrap,
        )
        return self.add(stage)

    # The measurements on the claim's own task.

    def runs(self, method: str) -> list[list[str]]:
        """The score tables under one method: for each rule, those of all shards."""
        on_task = self.on_task
        runs = [
            self.ablate(on_task, self.circuit, method),
            on_task.random_baseline(self.circuit, method, self.spec),
            on_task.measure(Confounds, self.circuit, method),
        ]
        if method == self.primary:
            count = min(self.circuits.size, len(all_nodes(self.subject.model.shape)))
            spread = on_task.spread(self.circuit, method)
            most = self.spec.nodes_alone
            scored = self.circuits.of(self.subject, detailed=most is not None)
            count = count if most is None else min(count, most)
            settings: dict[str, Any] = {"count": count, "most": most, "spread": spread}
            runs.append(on_task.measure(Nodes, scored, method, **settings))
            runs.append(self.graded(on_task, everywhere=False))
        return runs

    def ablate(self, on: PromptsOnModel, circuit: str, method: str) -> list[str]:
        return on.measure(Ablate, circuit, method, complement=self.complement)

    def graded(self, on: PromptsOnModel, everywhere: bool) -> list[str]:
        """Nothing unless it is asked for."""
        if "graded" not in self.spec.evidence:
            return []
        return on.measure(Graded, self.circuit, self.primary, everywhere=everywhere)

    def doses(self, on: PromptsOnModel, **settings: Any) -> list[str]:
        assert self.spec.steer is not None
        doses = sorted(self.spec.steer.doses)
        return on.measure(
            Steer, self.circuit, NO_METHOD, shifts=self.shifts(), doses=doses, **settings
        )

    def random_doses(self) -> list[str]:
        """The primary method's random circuits, at the dose that did best."""
        on_task, spec = self.on_task, self.spec
        steered = on_task.sample({NO_METHOD: self.doses(on_task)}, self.subject.task)
        scores = []
        for draws in draw_ranges(spec.random_circuits, self.study.engine.shard_draws):
            note = f"draws {draws[0] + 1} to {draws[1]}"
            spread = on_task.spread(self.circuit, self.primary)
            random = Drawn(
                draws=draws, seed=self.study.seed, match=spec.random_match, spread=spread
            )
            scores += on_task.measure(
                RandomSteer,
                self.circuit,
                NO_METHOD,
                note,
                dose=self.add(BestDose(steered=steered)).outputs["dose"],
                shifts=self.shifts(random, note),
                draws=draws,
                **on_task.rows_of_a_draw(spec),
            )
        return scores

    def shifts(self, random: Drawn | None = None, note: str = "") -> str:
        """From the discovery rows, if there are any."""
        steer, task = self.spec.steer, self.subject.task
        assert steer is not None
        at = steering_site(steer, self.subject.model.shape)
        # A stored vector needs no rows, so it takes those that are cached anyway.
        on = self.on(task.discovery or task.main) if steer.unit == "shift" else self.on_task
        return on.shifts(self.circuit, note, unit=steer.unit, at=at, random=random)

    def restoration(self) -> list[str]:
        """Nothing for a task with no counterfactual to restore the circuit in."""
        if not self.subject.task.main.prompts.has_counterfactuals:
            return []
        return self.on_task.measure(Restore, self.circuit, CLEAN)

    def counterfactuals(self) -> dict[str, SampleFiles]:
        """Each of the task's counterfactuals, if it has several."""
        task = self.subject.task
        if len(task.test) == 1:
            return {}
        methods = list(filter(reads_counterfactuals, self.claim.methods))
        samples = {}
        for name, prompts in task.test.items():
            on_prompts = self.on(prompts)
            runs = {method: self.ablate(on_prompts, self.circuit, method) for method in methods}
            samples[name] = on_prompts.sample(runs, task)
        return samples

    def further_evidence(self, test: str, detailed: str) -> list[str]:
        is_drawn = test == "hypothesis_tests"
        return self.on_task.measure(
            FurtherEvidence,
            self.circuit if test == "per_prompt" else detailed,
            self.primary,
            test=test,
            seed=self.study.seed,
            complement=self.complement,
            match=self.spec.random_match,
            spread=self.on_task.spread(self.circuit, self.primary) if is_drawn else None,
            rank=self.spec.circuit.rank,
            parts=self.circuits.size,
        )

    def token_losses(
        self, on: PromptsOnModel, methods: Sequence[str], task: ResolvedTask | None
    ) -> TokenFiles:
        tokens = {method: on.measure(TokenLosses, self.circuit, method) for method in methods}
        return TokenFiles(
            sample=on.sample({}, task),
            tokens=tokens,
            tokenizer=on.model.tokenizer_folder,
            tokenizer_digest=on.model.tokenizer_digest,
        )

    def dictionary_fit(self) -> str | None:
        """None for a circuit that names no dictionary."""
        dictionaries = self.subject.units.dictionaries()
        if not dictionaries:
            return None
        on_task = self.on_task
        stage = DictionaryFit(
            model=on_task.setup(), prompts=on_task.prompts, circuit=self.circuit, units=dictionaries
        )
        return on_task.add(stage, on_task.label).outputs["fit"]

    @cached_property
    def verification(self) -> str | None:
        """None on a library's backend, which is what the check compares with."""
        if self.subject.backend != "incremental":
            return None
        return self.on_task.verify(
            self.subject.example,
            self.primary,
            self.complement,
            has_scores=not self.study.only,
            is_graded="graded" in self.spec.evidence,
            is_steered=self.spec.steer is not None,
        )

    # The measurements on other tasks.

    def control(self, task: ResolvedTask) -> ControlFiles:
        """Both sides of specificity get one intervention."""
        everywhere = self.claim.lacks_positions(task)

        def knockouts(on: PromptsOnModel) -> dict[str, list[str]]:
            if on is self.on_task and not everywhere:  # the claim's own runs serve
                return {each: self.ablate(on, self.circuit, each) for each in self.claim.methods}
            settings: dict[str, Any] = {"complement": self.complement, "everywhere": everywhere}
            return {
                method: on.measure(Specificity, self.circuit, method, **settings)
                for method in self.claim.methods
            }

        on_control = self.on(task.main)
        runs, task_runs = knockouts(on_control), knockouts(self.on_task)
        runs[self.primary] += self.graded(on_control, everywhere)
        task_runs[self.primary] += self.graded(self.on_task, everywhere)
        if self.spec.steer:
            runs[NO_METHOD] = self.doses(on_control, is_control=True, everywhere=everywhere)
        return ControlFiles(sample=on_control.sample(runs, task), task_runs=task_runs)

    def contrast(self, task: ResolvedTask) -> SampleFiles:
        on_contrast = self.on(task.main)
        everywhere = self.claim.lacks_positions(task)
        scores = on_contrast.measure(Contrast, self.circuit, self.primary, everywhere=everywhere)
        return on_contrast.sample({self.primary: scores}, task)

    # The measurements on other models.

    def necessity_and_sufficiency(self, subject: Subject, circuit: str) -> SampleFiles:
        """What I1 and I2 need under the primary method, for the claim and each replica alike."""
        on_task = self.on(subject.task.main, subject)
        ablations = self.ablate(on_task, circuit, self.primary)
        draws = on_task.random_baseline(circuit, self.primary, self.spec)
        is_mediator = self.subject.example.is_mediator
        can_restore = is_mediator and subject.task.main.prompts.has_counterfactuals
        restore = on_task.measure(Restore, circuit, CLEAN) if can_restore else []
        return on_task.sample({self.primary: ablations + draws}, subject.task, restore)

    def own_model_as_replica(self, axis: str, sample: SampleFiles) -> ReplicaFiles:
        model = self.subject.model
        return ReplicaFiles(
            axis=axis,
            name=model.label,
            origin="claim",
            step=model.spec.step,
            identity=model.identity,
            is_claims_model=True,
            circuit=self.circuit,
            sample=sample,
        )

    def replica(self, replica: ResolvedReplica) -> ReplicaFiles:
        subject = replica.subject
        origin, circuit = self.circuits.of_replica(replica)
        return ReplicaFiles(
            axis=replica.axis,
            name=replica.spec.name or "",
            origin=origin,
            step=subject.model.spec.step,
            identity=subject.model.identity,
            circuit=circuit,
            sample=self.necessity_and_sufficiency(subject, circuit) if circuit else None,
        )

    def embedding_cosines(self) -> str | None:
        """They tell a new seed from a fine-tune. None for a claim with no seeds."""
        seeds = [replica.subject for replica in self.claim.replicas if replica.axis == "seed"]
        if not seeds:
            return None
        stage = Embeddings(
            model=self.on_task.setup(),
            prompts=self.on_task.prompts,
            seeds=[self.on(seed.task.main, seed).setup() for seed in seeds],
        )
        return self.on_task.add(stage, self.claim.name, self.on_task.shards[0]).outputs["cosines"]

    # The measurements that go with a search.

    def alternatives(self) -> dict[str, AlternativeFiles]:
        """The repaired and the rival circuit, if asked for, with their runs on the test rows."""
        circuits = {}
        if "repair" in self.spec.evidence:
            circuits["repaired"] = self.circuits.repaired()
        if "rivals" in self.spec.evidence:
            circuits["rival"] = self.circuits.rival()
        return {kind: self.alternative(kind, circuit) for kind, circuit in circuits.items()}

    def alternative(self, kind: str, circuit: str) -> AlternativeFiles:
        task = self.subject.task.searched
        on_test = self.on(task.main)
        runs = on_test.measure(
            Alternative,
            circuit,
            self.primary,
            kind,
            claimed=self.circuit,
            complement=self.complement,
            is_rival=kind == "rival",
        )
        sample = on_test.sample({self.primary: runs}, task)
        return AlternativeFiles(circuit=circuit, sample=sample)

    def map(self) -> SampleFiles:
        """Claims with no links share it. Positions come in their usual order in a prompt."""
        task = self.subject.task.searched
        assert task.discovery is not None
        rows = task.discovery.prompts.rows
        positions = sorted(
            task.discovery.prompts.positions,
            key=lambda name: (sum(row.at([name])[0] + row.at([name])[-1] for row in rows), name),
        )
        on = self.datasets.of(replace(self.subject, units=Units(streams=True)), task.discovery)
        circuit = self.circuit if self.subject.units.routes else self.circuits.given(Circuit())
        layers = self.subject.model.shape.layers
        runs = on.measure(Map, circuit, CLEAN, positions=positions, layers=layers)
        return on.sample({NO_METHOD: runs}, task)

    def fit_losses(self) -> list[str]:
        """Those of optimal ablation's constants."""
        runs = FITTED_RUNS[Ablate.rule] if OPTIMAL in self.claim.methods else ()
        fits = [self.on_task.fit(self.circuit, run, self.complement) for run in runs]
        return [fit.outputs["losses"] for fit in fits]

    # What all of the above share.

    def add(self, stage: Stage) -> Job:
        return self.datasets.jobs.add(stage, self.claim.name)

    def on(self, prompts: PromptSet, subject: Subject | None = None) -> PromptsOnModel:
        """By default on the claim's own model."""
        return self.circuits.on(prompts, subject or self.subject)

    @property
    def further_tests(self) -> list[str]:
        """Each runs the circuit alone, which not every circuit can."""
        if not self.subject.example.runs_alone:
            return []
        return sorted(set(self.spec.evidence).difference(SEARCHING_EVIDENCE, ["graded"]))
