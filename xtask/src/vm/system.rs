//! What a guest boots.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::Series;
use super::distro::Distro;

#[derive(Clone)]
pub enum System {
    /// One of Debian's kernels, over this host's files.
    Kernel(Series),
    /// A disk with its own boot loader, kernel and programs, and cloud-init.
    Image { name: &'static str, disk: PathBuf },
}

#[derive(clap::Args, Default)]
pub struct Choice {
    /// Boot this kernel of Debian's, over this host's files
    #[arg(long, conflicts_with_all = ["distro", "image"])]
    kernel: Option<Series>,
    /// Boot this distribution's cloud image, fetched and given the suite's tools on first use
    #[arg(long)]
    distro: Option<Distro>,
    /// Boot this disk image, which is left unchanged. With --distro, it replaces the download
    #[arg(long, value_name = "FILE")]
    image: Option<PathBuf>,
}

impl Choice {
    /// Fetches an image if it must.
    pub fn system(&self) -> Result<Option<System>> {
        let find =
            |file: &PathBuf| file.canonicalize().with_context(|| format!("--image {}", file.display()));
        Ok(match (self.distro, self.image.as_ref().map(find).transpose()?) {
            (Some(distro), file) => Some(System::Image { name: distro.name(), disk: distro.disk(file)? }),
            (None, Some(disk)) => Some(System::Image { name: "image", disk }),
            (None, None) => self.kernel.map(System::Kernel),
        })
    }
}

impl System {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Kernel(series) => series.name(),
            Self::Image { name, .. } => name,
        }
    }
}

impl Default for System {
    fn default() -> Self {
        Self::Kernel(Series::Linux6_1)
    }
}
