//! Regions and windows, and a shadow of the bytes that each should hold.

use std::ops::Range;

use cambric_core::{Access, Error, KeyChoice, Region, RegionOptions, RemoteRegion};

use crate::atomics::CELLS;
use crate::hosts::Serving;
use crate::journal::{note, reach};
use crate::memory::{Block, Shape, pattern};
use crate::plan::Dice;
use crate::world::World;

/// The memory of a region. It starts with the cells that atomics use.
pub(crate) struct Area {
    pub(crate) host: usize,
    block: Block,
    pub(crate) is_opaque: bool,
    pub(crate) shadow: Vec<u8>,
    /// Its bytes when it was revoked, or its process died.
    last: Option<Vec<u8>>,
}

/// A region, or a window onto one.
pub(crate) struct Door {
    pub(crate) area: usize,
    pub(crate) range: Range<usize>,
    pub(crate) access: Access,
    /// `None` once it is revoked.
    pub(crate) region: Option<Region>,
    /// How it was last described to peers.
    pub(crate) described: Option<(usize, RemoteRegion)>,
}

impl World {
    pub(crate) fn area_bytes(&self, area: usize, range: Range<usize>) -> Vec<u8> {
        match &self.areas[area] {
            Area { last: Some(bytes), .. } => bytes[range].to_vec(),
            Area { block, .. } => self.arena.read(block, range),
        }
    }

    /// The doors of a host that are open.
    fn doors_of(&self, host: usize) -> Vec<usize> {
        let is_open = |door: &Door| door.region.is_some() && self.areas[door.area].host == host;
        (0..self.doors.len()).filter(|&door| is_open(&self.doors[door])).collect()
    }

    fn region_options(&mut self) -> (Access, RegionOptions) {
        let all = Access::all();
        let access = self.rng.pick(&[Access::READ, Access::WRITE, all, all, all, all]);
        let key = if self.rng.one_in(5) {
            KeyChoice::Chosen(self.doors.len() as u64)
        } else {
            KeyChoice::Random
        };
        let options = RegionOptions::new(access).key(key);
        (access, if self.rng.one_in(4) { options.virtual_addresses() } else { options })
    }

    fn add_door(&mut self, area: usize, range: Range<usize>, access: Access, region: Region) {
        note!(self, "door {} opens {range:?} of area {area}: {access:?}", self.doors.len());
        let process = self.process(self.areas[area].host);
        if process.serving == Serving::ByRegion {
            process.domain.count_writes(region, process.served).unwrap();
        }
        self.doors.push(Door { area, range, access, region: Some(region), described: None });
    }

    /// Registers a region or, if the host has one, perhaps opens a window onto it.
    pub(crate) fn register(&mut self, station: usize) {
        let (host, (access, options)) = (self.stations[station].host, self.region_options());
        let doors = self.doors_of(host);
        if doors.len() >= 3 {
            return;
        }
        if let Some(&door) = doors.first().filter(|_| self.rng.bool()) {
            let Door { area, region: Some(parent), ref range, .. } = self.doors[door] else {
                return;
            };
            let range = self.rng.usize(CELLS..range.end)..range.end;
            let window = self.process(host).domain.window(parent, range.clone(), options);
            return self.add_door(area, range, access, window.unwrap());
        }
        let is_long = self.plan.longest > 1000 && self.rng.one_in(10);
        let len = CELLS + if is_long { 200_000 } else { 4 * self.plan.longest };
        let shadow = [&[0; 8], pattern(self.areas.len() + 5000, len - 8)].concat();
        let is_opaque = self.picks_opaque(station);
        let shape = if is_opaque { Shape::Opaque } else { Shape::Flat };
        let (block, buffer) = self.arena.lend(usize::MAX, &shadow, shape);
        let region = self.process(host).domain.register(buffer, options).unwrap();
        self.areas.push(Area { host, block, is_opaque, shadow, last: None });
        self.add_door(self.areas.len() - 1, 0..len, access, region);
    }

    pub(crate) fn revoke_any(&mut self, station: usize) {
        let doors = self.doors_of(self.stations[station].host);
        if !doors.is_empty() {
            let door = self.rng.pick(&doors);
            reach("a region was revoked");
            self.revoke(door);
        }
    }

    pub(crate) fn revoke(&mut self, door: usize) {
        let Door { area, region: Some(region), ref range, .. } = self.doors[door] else { return };
        let (host, is_window) = (self.areas[area].host, range.start > 0);
        let has_windows =
            self.doors_of(host).iter().any(|&other| other > door && self.doors[other].area == area);
        note!(self, "door {door} is revoked");
        match self.process(host).domain.revoke(region) {
            Ok(buffer) if !is_window => {
                assert!(!has_windows, "a region was revoked from under its window");
                self.areas[area].last = Some(self.area_bytes(area, 0..buffer.len()));
            }
            Ok(_) => {}
            Err(error) => {
                return assert!(has_windows && matches!(error, Error::InUse(_)), "{error}");
            }
        }
        self.doors[door].region = None;
    }

    /// A host dies, and its regions with it.
    pub(crate) fn lose_regions(&mut self, host: usize) {
        for door in self.doors_of(host) {
            let area = self.doors[door].area;
            self.areas[area].last = Some(self.area_bytes(area, 0..self.areas[area].shadow.len()));
            self.doors[door].region = None;
        }
    }

    /// A door of a station's host, with a descriptor of it. It may be one that has been revoked.
    pub(crate) fn door_at(
        &mut self,
        station: usize,
        may_be_stale: bool,
    ) -> Option<(usize, RemoteRegion)> {
        let mut doors = self.doors_of(self.stations[station].host);
        let was_given = |door: &Door| door.described.is_some_and(|(by, _)| by == station);
        doors.extend(
            (0..self.doors.len()).rev().find(|&door| may_be_stale && was_given(&self.doors[door])),
        );
        let door = self.rng.choice(doors)?;
        if let (Some(region), Some(_)) = (self.doors[door].region, self.stations[station].endpoint)
        {
            let (domain, endpoint) = self.at(station);
            self.doors[door].described =
                Some((station, domain.describe(region, endpoint).unwrap()));
        }
        let (_, full) = self.doors[door].described.filter(|&(by, _)| by == station)?;
        let bare = RemoteRegion::from_key(full.key(), full.address());
        Some((door, if self.rng.one_in(4) { bare } else { full }))
    }

    /// Every byte that no unfinished or failed access may have changed is as it should be.
    pub(crate) fn check_areas(&self) {
        for (area, Area { shadow, .. }) in self.areas.iter().enumerate() {
            let mut bytes = self.area_bytes(area, 0..shadow.len());
            let unknown = self
                .scopes
                .values()
                .filter(|scope| scope.area == area)
                .map(|scope| scope.range.clone());
            for range in unknown.chain(std::iter::once(0..8)) {
                bytes[range.clone()].copy_from_slice(&shadow[range]);
            }
            let wrong = || bytes.iter().zip(shadow).position(|(found, wanted)| found != wanted);
            assert!(bytes == *shadow, "area {area} has a wrong byte at {:?}", wrong());
        }
    }
}
