//! `btl-verbs manuals`: writes the man pages and the shell completions, for `make install`.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap_complete::Shell;

const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions/btl-verbs"),
    (Shell::Zsh, "zsh/site-functions/_btl-verbs"),
    (Shell::Fish, "fish/vendor_completions.d/btl-verbs.fish"),
];

/// Write the man pages and the completions for bash, zsh and fish
#[derive(clap::Args)]
pub struct Arguments {
    /// A directory that is laid out like /usr/share, such as ~/.local/share
    #[arg(value_hint = clap::ValueHint::DirPath)]
    directory: PathBuf,
}

pub fn run(Arguments { directory }: Arguments, mut command: clap::Command) -> Result<ExitCode> {
    let mut write = || {
        let pages = directory.join("man/man1");
        fs::create_dir_all(&pages)?;
        clap_mangen::generate_to(command.clone(), pages)?;
        for (shell, place) in COMPLETIONS {
            let (path, mut script) = (directory.join(place), Vec::new());
            clap_complete::generate(shell, &mut command, "btl-verbs", &mut script);
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            fs::write(path, script)?;
        }
        std::io::Result::Ok(ExitCode::SUCCESS)
    };
    write().with_context(|| format!("cannot write the manuals under {directory:?}"))
}
