//! The host's metrics. Every label comes from a closed list, so no run can add a series.

use std::sync::{Arc, Mutex};

use prometheus::core::{Collector, Desc};
use prometheus::proto::{self, MetricFamily, MetricType};
use prometheus::{
    HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, TextEncoder,
};
use serde::{Deserialize, Serialize};
use varek_common::Action;

use crate::registry::Registry;
use crate::{Backend, Error, lock};

/// The upper bounds of the buckets in which wardens count their mediator's latencies. One more takes the rest.
pub const LATENCY_BOUNDS_US: [u32; 10] = [10, 25, 50, 100, 250, 1_000, 5_000, 25_000, 100_000, 1_000_000];
const VERDICTS: [&str; 3] = ["SATISFIED", "UNSATISFIED", "UNKNOWN"];
const ROUTES: [&str; 2] = ["kernel", "mediator"];
const LIMITS: [&str; 7] = ["memory", "cpu", "pids", "time", "files", "output", "tmp"];
const BACKENDS: [Backend; 2] = [Backend::Bpf, Backend::Notify];

/// What has happened in a run since its last report.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub verdicts: Vec<VerdictCount>,
    pub latencies: [u64; LATENCY_BOUNDS_US.len() + 1],
    pub latency_sum_us: u64,
    pub certificates_rejected: u64,
    /// How often the run was frozen for its ring to drain, and for how long in all.
    pub stalls: u64,
    pub stalled_us: u64,
    /// The fullest that the ring has been, from 0 to 1.
    pub ring_peak: Option<f64>,
    /// In a run's first report: its backend, and the microseconds from `varek run` to the agent's release.
    pub started: Option<(Backend, u64)>,
    pub limits_hit: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VerdictCount {
    pub verdict: String,
    pub action: String,
    pub via: String,
    pub count: u64,
}

pub struct Metrics {
    registry: prometheus::Registry,
    verdicts: IntCounterVec,
    latency: Latency,
    pub certificates_rejected: IntCounter,
    stalls: IntCounter,
    stalled: prometheus::Counter,
    ring_use: prometheus::Histogram,
    pub lost: IntCounter,
    pub orphans: IntCounter,
    start_up: HistogramVec,
    limits_hit: IntCounterVec,
    active: IntGaugeVec,
    tables: IntGauge,
    hooks: IntGauge,
}

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
        let registry = prometheus::Registry::new();
        macro_rules! register {
            ($metric:expr) => {{
                let metric = $metric?;
                registry.register(Box::new(metric.clone()))?;
                metric
            }};
        }
        let histogram =
            |name, help, buckets: &[f64]| HistogramOpts::new(name, help).buckets(buckets.to_vec());
        let start_up = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, 30.0];
        let metrics = Self {
            verdicts: register!(IntCounterVec::new(
                Opts::new("varek_verdicts_total", "Recorded decisions."),
                &["verdict", "action", "via"]
            )),
            latency: register!(Latency::new()),
            certificates_rejected: register!(IntCounter::new(
                "varek_certificates_rejected_total",
                "Tables and decisions whose certificate the checker rejected."
            )),
            stalls: register!(IntCounter::new(
                "varek_ring_stalls_total",
                "Times a run was frozen for its ring to drain."
            )),
            stalled: register!(prometheus::Counter::new(
                "varek_ring_stalled_seconds_total",
                "Time that runs spent frozen for their rings to drain."
            )),
            ring_use: register!(prometheus::Histogram::with_opts(histogram(
                "varek_ring_use_ratio",
                "The fullest that a busy run's ring was in each second.",
                &[0.05, 0.1, 0.25, 0.5, 0.75, 0.9]
            ))),
            lost: register!(IntCounter::new(
                "varek_ring_full_total",
                "Calls refused because their record found no room."
            )),
            orphans: register!(IntCounter::new(
                "varek_runs_orphaned_total",
                "Runs cleared away after their warden died."
            )),
            start_up: register!(HistogramVec::new(
                histogram(
                    "varek_run_start_seconds",
                    "Time from `varek run` to the agent's release.",
                    &start_up
                ),
                &["backend"]
            )),
            limits_hit: register!(IntCounterVec::new(
                Opts::new("varek_limits_hit_total", "Runs that met a limit."),
                &["limit"]
            )),
            active: register!(IntGaugeVec::new(Opts::new("varek_runs_active", "Live runs."), &["backend"])),
            tables: register!(IntGauge::new(
                "varek_tables_loaded",
                "Tables in the kernel, unused ones included."
            )),
            hooks: register!(IntGauge::new("varek_hooks_attached", "1 if this host can take `bpf` runs.")),
            registry,
        };
        // A series that first appears above zero would hide its first increase from `rate`.
        for (verdict, action) in
            VERDICTS.iter().flat_map(|it| Action::ALL.iter().map(move |action| (it, action)))
        {
            ROUTES
                .iter()
                .for_each(|via| drop(metrics.verdicts.with_label_values(&[verdict, action.name(), via])));
        }
        LIMITS.iter().for_each(|limit| drop(metrics.limits_hit.with_label_values(&[limit])));
        BACKENDS.iter().for_each(|backend| drop(metrics.start_up.with_label_values(&[backend.name()])));
        Ok(metrics)
    }

    /// Takes the whole report or none of it.
    pub fn add(&self, report: &Report) -> Result<(), Error> {
        let is_known = |counted: &VerdictCount| {
            VERDICTS.contains(&&*counted.verdict)
                && ROUTES.contains(&&*counted.via)
                && Action::ALL.iter().any(|action| action.name() == counted.action)
        };
        if !report.verdicts.iter().all(is_known)
            || !report.limits_hit.iter().all(|it| LIMITS.contains(&&**it))
        {
            return Err(Error::Refused("the report has a label that this daemon does not know".into()));
        }
        for VerdictCount { verdict, action, via, count } in &report.verdicts {
            self.verdicts.with_label_values(&[verdict, action, via]).inc_by(*count);
        }
        self.latency.add(report);
        self.certificates_rejected.inc_by(report.certificates_rejected);
        self.stalls.inc_by(report.stalls);
        self.stalled.inc_by(seconds(report.stalled_us));
        report.ring_peak.iter().for_each(|peak| self.ring_use.observe(peak.clamp(0.0, 1.0)));
        if let Some((backend, microseconds)) = report.started {
            self.start_up.with_label_values(&[backend.name()]).observe(seconds(microseconds));
        }
        report.limits_hit.iter().for_each(|limit| self.limits_hit.with_label_values(&[limit]).inc());
        Ok(())
    }

    pub fn render(&self, runs: &Registry) -> String {
        for backend in BACKENDS {
            self.active.with_label_values(&[backend.name()]).set(runs.count(backend) as i64);
        }
        self.tables.set(runs.kernel.as_ref().map_or(0, |kernel| kernel.tables.count() as i64));
        self.hooks.set(runs.kernel.is_ok().into());
        TextEncoder::new().encode_to_string(&self.registry.gather()).unwrap_or_default()
    }
}

fn seconds(microseconds: u64) -> f64 {
    microseconds as f64 / 1e6
}

/// A histogram that takes counts by the bucket; the library's takes one observation at a time.
#[derive(Clone)]
struct Latency {
    description: Desc,
    totals: Arc<Mutex<Report>>,
}

impl Latency {
    fn new() -> prometheus::Result<Self> {
        let (name, help) = ("varek_escalation_seconds", "Time that the mediator took over a call.");
        let description = Desc::new(name.into(), help.into(), Vec::new(), Default::default())?;
        Ok(Self { description, totals: Arc::default() })
    }

    fn add(&self, report: &Report) {
        let mut totals = lock(&self.totals);
        totals
            .latencies
            .iter_mut()
            .zip(report.latencies)
            .for_each(|(sum, more)| *sum = sum.saturating_add(more));
        totals.latency_sum_us = totals.latency_sum_us.saturating_add(report.latency_sum_us);
    }
}

impl Collector for Latency {
    fn desc(&self) -> Vec<&Desc> {
        vec![&self.description]
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let totals = lock(&self.totals);
        let up_to = |buckets: usize| {
            totals.latencies.iter().take(buckets).fold(0, |sum: u64, it| sum.saturating_add(*it))
        };
        let bucket = |(index, bound): (usize, u32)| {
            let mut bucket = proto::Bucket::default();
            bucket.set_upper_bound(seconds(bound.into()));
            bucket.set_cumulative_count(up_to(index + 1));
            bucket
        };
        let mut histogram = proto::Histogram::default();
        histogram.set_bucket(LATENCY_BOUNDS_US.into_iter().enumerate().map(bucket).collect());
        histogram.set_sample_count(up_to(usize::MAX));
        histogram.set_sample_sum(seconds(totals.latency_sum_us));
        let mut metric = proto::Metric::default();
        metric.set_histogram(histogram);
        let mut family = MetricFamily::default();
        family.set_name(self.description.fq_name.clone());
        family.set_help(self.description.help.clone());
        family.set_field_type(MetricType::HISTOGRAM);
        family.set_metric(vec![metric]);
        vec![family]
    }
}
