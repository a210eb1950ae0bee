//! A user at an interactive shell, on a pseudo-terminal of the test's own.

use std::fs::File;
use std::io::{Read, Write};
use std::sync::mpsc::{self, Receiver};

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use crate::launch::Process;
use crate::{Site, patience};

pub struct Terminal {
    master: File,
    output: Receiver<Vec<u8>>,
    /// Shown, but not yet waited for.
    unread: String,
    _shell: Process,
}

impl Terminal {
    pub const PROMPT: &str = "ready>";

    pub fn open(site: &Site) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(openpt(flags).unwrap());
        unlockpt(&master).unwrap();
        let side = || ioctl_tiocgptpeer(&master, flags).unwrap();
        // A test runner started in the background ignores the terminal's signals, and children inherit that.
        let mut shell = site.command(&["setsid", "--ctty", "env", "--default-signal", "dash", "-i"]);
        shell.env("PS1", Self::PROMPT).stdin(side()).stdout(side()).stderr(side());
        let shell = Process::start(&mut shell);

        let (mut screen, (sender, output)) = (master.try_clone().unwrap(), mpsc::channel());
        std::thread::spawn(move || {
            let mut room = [0; 1024];
            while let Ok(length @ 1..) = screen.read(&mut room)
                && sender.send(room[..length].to_vec()).is_ok()
            {}
        });
        let mut terminal = Self { master, output, unread: String::new(), _shell: shell };
        terminal.resize(24, 80);
        terminal.wait_for(Self::PROMPT);
        terminal
    }

    pub fn press(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    /// Types a command whose words need no quoting.
    pub fn enter(&mut self, words: &[String]) {
        self.press(&(words.join(" ") + "\n"));
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        tcsetwinsize(&self.master, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 })
            .unwrap();
    }

    /// Gives what was shown before this text.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) -> String {
        loop {
            if let Some((before, after)) = self.unread.split_once(text) {
                let before = before.to_owned();
                self.unread = after.to_owned();
                return before;
            }
            let Ok(more) = self.output.recv_timeout(patience()) else {
                panic!("the terminal never showed {text:?}, only:\n{}", self.unread)
            };
            self.unread += &String::from_utf8_lossy(&more);
        }
    }
}
