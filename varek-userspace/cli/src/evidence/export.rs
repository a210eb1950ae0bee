//! `varek export`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, ensure};
use varek_evidence::{AuditOptions, Follow, PublicKey, SigningKey, display_path};
use varek_evidence::{export_bundle, export_cyclonedx, export_ocsf, verify_signed_json};
use varek_policy::Places;

use super::{Evidence, print, seconds};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    /// CycloneDX 1.6, signed: every object that the run was allowed to reach
    Cyclonedx,
    /// OCSF events, one a line
    Ocsf,
    /// A folder that `varek audit` verifies on another machine
    Bundle,
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    evidence: Evidence,
    #[arg(long, value_enum, ignore_case = true, default_value = "cyclonedx")]
    format: Format,
    /// Write here, not to standard output; for a bundle, a folder to create
    #[arg(short, long, value_name = "PATH")]
    output: Option<PathBuf>,
    /// The agent's name [default: its command]
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Leave the CycloneDX document unsigned
    #[arg(long)]
    no_sign: bool,
    /// Check a CycloneDX document's signature against --pubkey, or else this host's key
    #[arg(long, value_name = "FILE", conflicts_with_all = ["log", "output", "follow"])]
    verify: Option<PathBuf>,
    /// Keep writing OCSF events until the run ends
    #[arg(long)]
    follow: bool,
    /// Stop following when the stream has not grown for this long
    #[arg(long, value_name = "SECONDS", value_parser = seconds, requires = "follow")]
    idle: Option<Duration>,
}

impl Args {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        if let Some(document) = &self.verify {
            return self.verify(document);
        }
        ensure!(!self.follow || self.format == Format::Ocsf, "--follow needs `--format ocsf`");
        let (stream, options) = self.evidence.locate()?;
        let (options, agent) =
            (AuditOptions { allow_missing_policy: true, ..options }, self.agent.as_deref());
        let report = match self.format {
            Format::Cyclonedx => {
                let key = (!self.no_sign).then(signing_key).transpose()?;
                let (report, document) = export_cyclonedx(&stream, &options, agent, key.as_ref())?;
                if let Some(document) = document {
                    self.open_output(&stream)?
                        .write_all(document.as_bytes())
                        .context("cannot write the export")?;
                }
                report
            }
            Format::Ocsf => {
                let follow = if self.follow { Follow::Yes { idle: self.idle } } else { Follow::No };
                export_ocsf(&stream, &options, agent, follow, &mut self.open_output(&stream)?)?
            }
            Format::Bundle => export_bundle(
                &stream,
                &options,
                self.output.as_ref().context("name the bundle's folder with -o")?,
            )?,
        };
        if let Some(failure) = &report.failure {
            eprintln!("varek: the stream fails its audit: {failure}");
            return Ok(ExitCode::FAILURE);
        } else if report.tally.without_rules > 0 {
            eprintln!(
                "varek: {} allowed records were not decided again; give --policy",
                report.tally.without_rules
            );
        }
        Ok(ExitCode::SUCCESS)
    }

    fn verify(&self, document: &Path) -> anyhow::Result<ExitCode> {
        let (key, whose) = match &self.evidence.pubkey {
            Some(path) => (PublicKey::load(path)?, "given with --pubkey"),
            None => {
                let key = PublicKey::of_host(&Places::discover()?.key);
                (key.context("this host has no key; give the signer's with --pubkey")?, "this host's own key")
            }
        };
        let name = display_path(document);
        let verified =
            verify_signed_json(&fs::read(document).with_context(|| format!("cannot read {name}"))?, key);
        print(&match &verified {
            Ok(()) => format!("PASS: {name} is signed by {key} ({whose})\n"),
            Err(problem) => format!("FAIL: {name}: {problem}\n"),
        })?;
        Ok(if verified.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    fn open_output(&self, stream: &Path) -> anyhow::Result<Box<dyn Write>> {
        let Some(path) = self.output.as_ref().filter(|path| *path != Path::new("-")) else {
            return Ok(Box::new(io::stdout()));
        };
        let is_stream =
            path.canonicalize().is_ok_and(|path| stream.canonicalize().is_ok_and(|stream| stream == path));
        ensure!(!is_stream, "{} is the stream itself; export to another file", display_path(path));
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
        Ok(Box::new(file.with_context(|| format!("cannot create {}", display_path(path)))?))
    }
}

fn signing_key() -> anyhow::Result<SigningKey> {
    SigningKey::load_or_create(&Places::discover()?.key)
        .context("cannot sign the export (--no-sign leaves it unsigned)")
}
