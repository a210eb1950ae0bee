//! Having the kernel continue a stopped warden when a deadline comes.

use std::time::Duration;

use nix::sys::signal::{SigEvent, SigevNotify, Signal};
use nix::sys::time::TimeSpec;
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;

/// A stop discards a waiting `SIGCONT`, after which a periodic timer never fires again. So each has its own.
const ALARMS: u64 = 8;

/// An agent on a terminal can stop its warden by stopping itself, while its other processes go on. So the kernel is
/// told to continue the warden, at that second and the next few.
pub fn wake_from(time: u64) -> nix::Result<Vec<Timer>> {
    let alarm = |second| {
        let event = SigEvent::new(SigevNotify::SigevSignal { signal: Signal::SIGCONT, si_value: 0 });
        let mut timer = Timer::new(ClockId::CLOCK_REALTIME, event)?;
        let when = Expiration::OneShot(TimeSpec::from_duration(Duration::from_secs(second)));
        timer.set(when, TimerSetTimeFlags::TFD_TIMER_ABSTIME).map(|()| timer)
    };
    (time..time + ALARMS).map(alarm).collect()
}
