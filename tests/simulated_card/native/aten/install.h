// Each of these registers one part of the cards with torch, for good. `install_device` is first.
#pragma once

namespace simulated_card {

void install_device();
void install_factories();
void install_copies();
void install_operators();  // All that the two above have left.

}  // namespace simulated_card
