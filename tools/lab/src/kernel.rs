//! The guests' kernel and initramfs, from Debian's packages.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::apt::{Apt, Release};
use crate::cache;
use crate::command::output_of;

/// Debian 12 and 13 both carry this series.
const SERIES: &str = "6.12";

const MODULES: &str = "virtio_pci 9pnet_virtio 9p overlay virtio_net crc32_generic crc32c_generic libcrc32c \
    rdma_rxe siw rdma_ucm sch_netem 8021q dummy";

/// Hands over at once to a script outside the image, so that the image seldom changes.
const INIT: &str = "#!/bin/busybox sh
set -e
/bin/busybox mkdir -p /sbin /usr/bin /usr/sbin /proc /sys /dev /lab
/bin/busybox mount -t proc proc /proc
/bin/busybox --install -s
modprobe -a virtio_pci 9pnet_virtio 9p
mount -t 9p -o trans=virtio,msize=262144 control /lab
exec sh /lab/boot
";

/// The directory that holds `vmlinuz` and `initramfs`.
pub fn images() -> Result<PathBuf> {
    cache::entry("kernel", &format!("{SERIES} {MODULES} {INIT}"), |images| {
        let work = tempfile::tempdir_in(images)?;
        let tree = work.path().join("tree");
        let version = unpack_packages(&tree)?;
        add_soft_iwarp(&tree, &version)?;
        fs::copy(tree.join(format!("boot/vmlinuz-{version}")), images.join("vmlinuz"))?;
        let initramfs = work.path().join("initramfs");
        fill_initramfs(&initramfs, &tree, &version)?;
        output_of(
            Command::new("sh")
                .args(["-c", r#"find . | cpio --create --format=newc --owner=0:0 >"$0""#])
                .arg(images.join("initramfs"))
                .current_dir(initramfs),
        )?;
        Ok(())
    })
}

/// Returns the kernel's version, as `uname -r` gives it.
fn unpack_packages(tree: &Path) -> Result<String> {
    let release = Release::of_this_machine()?;
    let newest = match release {
        Release::Bookworm => format!("linux-image-{SERIES}-amd64"),
        Release::Trixie => "linux-image-amd64".to_owned(),
    };
    let apt = Apt::open(release)?;
    let missing = || format!("apt offers no {newest}; add Debian's security archive to its sources");
    let image =
        apt.dependencies(&newest, "linux-image-").with_context(missing)?.pop().with_context(missing)?;
    let version = image.trim_start_matches("linux-image-").to_owned();
    let headers = format!("linux-headers-{version}");
    let mut packages = apt.dependencies(&headers, "linux-headers-")?;
    packages.extend(apt.dependencies(&headers, "linux-kbuild-")?);
    packages.extend([image, headers, format!("linux-source-{SERIES}"), "busybox-static".to_owned()]);
    // Debian 12's packages use /lib and /bin, and Debian 13's use /usr. As on a real system, both are one.
    for directory in ["lib", "bin"] {
        fs::create_dir_all(tree.join("usr").join(directory))?;
        std::os::unix::fs::symlink(format!("usr/{directory}"), tree.join(directory))?;
    }
    apt.unpack(&packages, tree)?;
    Ok(version)
}

/// Debian's kernels are built without Soft-iWARP.
fn add_soft_iwarp(tree: &Path, version: &str) -> Result<()> {
    let sources = tree.join("usr/src");
    let driver = format!("linux-source-{SERIES}/drivers/infiniband/sw/siw");
    output_of(
        Command::new("tar")
            .args(["--extract", "--occurrence", "--file", &format!("linux-source-{SERIES}.tar.xz"), &driver])
            .current_dir(&sources),
    )?;
    let driver = sources.join(driver);
    let headers = sources.join(format!("linux-headers-{version}"));
    let makefile = fs::read_to_string(headers.join("Makefile"))?;
    fs::write(headers.join("Makefile"), makefile.replace(" /usr/src/", &format!(" {}/", sources.display())))?;
    output_of(
        Command::new("make")
            .env_remove("MAKEFLAGS")
            .args(["-j2", "CONFIG_RDMA_SIW=m", "CONFIG_DEBUG_INFO_BTF_MODULES=", "modules"])
            .arg(format!("M={}", driver.display()))
            .current_dir(headers),
    )?;
    let module = tree.join(format!("lib/modules/{version}/kernel/siw.ko"));
    output_of(Command::new("strip").args(["--strip-debug", "-o"]).arg(module).arg(driver.join("siw.ko")))?;
    Ok(())
}

fn fill_initramfs(initramfs: &Path, tree: &Path, version: &str) -> Result<()> {
    let index = |base: &Path| output_of(Command::new("/sbin/depmod").arg("-b").arg(base).arg(version));
    index(tree)?;
    let plan = output_of(
        Command::new("/sbin/modprobe")
            .args(["--all", "--show-depends", "--config=/dev/null", "--set-version", version, "--dirname"])
            .arg(tree)
            .args(MODULES.split_whitespace()),
    )?;
    let modules = initramfs.join("lib/modules").join(version);
    fs::create_dir_all(&modules)?;
    for module in plan.lines().filter_map(|line| line.trim().strip_prefix("insmod ")).map(Path::new) {
        let copy = modules.join(module.file_name().context("modprobe named no file")?);
        fs::copy(module, &copy)?;
        // Unpacking is slow on an emulated processor.
        if copy.extension().is_some_and(|extension| extension == "xz") {
            output_of(Command::new("xz").args(["--decompress", "--force"]).arg(copy))?;
        }
    }
    fs::copy(tree.join(format!("lib/modules/{version}/modules.builtin")), modules.join("modules.builtin"))?;
    index(initramfs)?;
    fs::create_dir(initramfs.join("bin"))?;
    fs::copy(tree.join("bin/busybox"), initramfs.join("bin/busybox"))?;
    fs::write(initramfs.join("init"), INIT)?;
    Ok(fs::set_permissions(initramfs.join("init"), fs::Permissions::from_mode(0o755))?)
}
