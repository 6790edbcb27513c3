// A stand-in for the header of this name, as Functions.h is.
#pragma once
