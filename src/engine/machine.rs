//! What the system says about memory: how much this process may have, and how much it has taken.

use std::fs;
use std::path::Path;

/// The machine's memory, or the limit of a control group that this process is in.
pub fn available_bytes() -> u64 {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let installed = Some(system.total_memory()).filter(|&bytes| bytes > 0);
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limit = group_limit(Path::new("/sys/fs/cgroup"), &groups);
    // No more can be addressed, on a 32-bit system.
    installed
        .into_iter()
        .chain(limit)
        .fold(isize::MAX as u64, u64::min)
}

/// The lowest limit of the group and those above it, in either version of control groups. `groups`
/// has a line `ID:CONTROLLERS:PATH` for each hierarchy, and version 2 names no controller.
fn group_limit(mount: &Path, groups: &str) -> Option<u64> {
    let limit = |(controller, file): (&str, &str)| {
        let own = groups.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            controllers
                .split(',')
                .any(|it| it == controller)
                .then_some(path)
        });
        // In a container, the mount's root may be the group itself.
        let folders = Path::new(own.unwrap_or("").trim_start_matches('/')).ancestors();
        let read = |folder| fs::read_to_string(mount.join(controller).join(folder).join(file)).ok();
        folders
            .filter_map(|folder| read(folder)?.trim().parse().ok())
            .min()
    };
    let versions = [("", "memory.max"), ("memory", "memory.limit_in_bytes")];
    versions.into_iter().filter_map(limit).min()
}

/// A figure of `/proc/self/status`, or 0 where there is none.
fn status_bytes(field: &str) -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let value = status.lines().find_map(|line| line.strip_prefix(field));
    let kilobytes = value.and_then(|text| text.trim_end_matches("kB").trim().parse::<u64>().ok());
    kilobytes.unwrap_or(0) << 10
}

/// The resident heap and stacks.
pub fn heap_bytes() -> u64 {
    status_bytes("RssAnon:")
}

#[cfg(feature = "gpu")]
pub fn resident_bytes() -> u64 {
    status_bytes("VmRSS:")
}

/// The most that has been resident so far.
pub fn peak_bytes() -> u64 {
    status_bytes("VmHWM:")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_above_the_process_counts() {
        let mount = tempfile::tempdir().unwrap();
        let limit = |groups| group_limit(mount.path(), groups);
        let write = |file: &str, text: &str| {
            let path = mount.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        assert_eq!(limit(""), None);
        write("apps/memory.max", "500\n");
        write("apps/this/memory.max", "max\n");
        write("apps/other/memory.max", "100\n");
        assert_eq!(limit("0::/apps/this\n"), Some(500));
        write("memory/job/memory.limit_in_bytes", "300\n");
        assert_eq!(limit("4:cpu,memory:/job\n0::/\n"), Some(300));
        write("memory.max", "200\n");
        assert_eq!(limit(""), Some(200));
    }
}
